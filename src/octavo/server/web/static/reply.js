// Asks the model for one reply, and writes it into its message as it comes.

import { startChat } from "./api.js";
import { branchOf, requestMessages } from "./conversation.js";
import * as models from "./models.js";
import { dismiss, notify } from "./notices.js";
import { sampling } from "./settings.js";

// Chunks that come closer together were held up on their way, and say nothing of the model's speed.
const MIN_TIMED_MILLISECONDS = 50;

/** Never throws: a failure goes into the message. `onProgress` gets what the reply waits for, or nothing for new text. */
export async function generate(conversation, message, signal, onProgress) {
  const { model } = message;
  try {
    // The model may have been unloaded since the list was read.
    await models.readModels({ signal });
    const card = models.cardOf(model);
    const mustLoad = card && card.status !== "loaded";
    if (mustLoad) {
      models.markLoading(card);
      onProgress(`Loading ${model}…`);
    }
    const [branch, withImages] = [branchOf(conversation, message.parent), models.readsImages(card)];
    if (withImages || !branch.some(({ images }) => images?.length)) dismiss("images");
    else notify("images", `${model} cannot read images, so it gets only the text of this conversation.`);
    const messages = requestMessages(conversation.system, branch, withImages);
    const chunks = await startChat({ ...sampling(), model, messages }, signal).finally(() => mustLoad && models.refresh());
    onProgress("Reading the prompt…");
    await receive(chunks, message, onProgress);
  } catch (error) {
    if (signal.aborted) message.finish_reason = "abort";
    else message.error = error.message;
  }
}

async function receive(chunks, message, onProgress) {
  let first = null;
  for await (const { choices: [choice], usage, time } of chunks) {
    message.content += choice?.delta.content ?? "";
    if (choice?.delta.reasoning) message.reasoning = (message.reasoning ?? "") + choice.delta.reasoning;
    if (choice?.finish_reason) message.finish_reason = choice.finish_reason;
    if (!usage?.completion_tokens) continue;
    message.prompt_tokens = usage.prompt_tokens;
    message.completion_tokens = usage.completion_tokens;
    if (usage.prompt_tokens_details) message.cached_tokens = usage.prompt_tokens_details.cached_tokens;
    // The time starts with the first tokens, so that it leaves out loading and the prompt.
    first ??= { time, count: usage.completion_tokens };
    const [count, milliseconds] = [usage.completion_tokens - first.count, time - first.time];
    if (count && milliseconds >= MIN_TIMED_MILLISECONDS) {
      message.tokens_per_second = Math.round((count / milliseconds) * 1e5) / 100;
    }
    onProgress();
  }
}
