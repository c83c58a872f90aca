// The server's routes. Every failure becomes an error whose message is for the user.

import { askForKey, keyHeaders } from "./key.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const CUT_OFF = "The connection broke before the reply was complete.";

async function request(path, { body, signal, mayAskForKey = true }) {
  // This file's address holds the root path, however the page's own was spelt.
  const url = new URL(`../v1/${path}`, import.meta.url);
  const headers = { ...keyHeaders(), ...(body && { "content-type": "application/json" }) };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal, cache: "no-store" };
  const response = await fetch(url, options).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok) return response;
  if (response.status === 401) {
    if (mayAskForKey && (await askForKey())) return request(path, { body, signal });
    throw new Error("This server needs an API key.");
  }
  // A proxy's error is seldom JSON.
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `The server answered ${`${response.status} ${response.statusText}`.trim()}.`);
}

export async function listModels(options) {
  return (await (await request("models", options)).json()).data;
}

/** Resolves once the server has accepted the request, to the reply's chunks. Each has the `time` at which it came. */
export async function startChat(fields, signal) {
  const body = { ...fields, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  return readChunks(await request("chat/completions", { body, signal }));
}

async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error(CUT_OFF);
    const [time, lines] = [performance.now(), (rest + value).split("\n")];
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield { ...chunk, time };
    }
  }
}
