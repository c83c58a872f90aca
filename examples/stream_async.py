"""Print a completion as it is made, from an event loop. Takes the engine's flags, such as --model."""

import asyncio

from octavo import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from octavo.sampling_params import RequestOutputKind
from octavo.utils import FlexibleArgumentParser, random_uuid


async def main(engine):
    params = SamplingParams(max_tokens=48, output_kind=RequestOutputKind.DELTA)
    async for output in engine.generate("Once upon a time", params, request_id=random_uuid()):
        print(output.outputs[0].text, end="", flush=True)
    print(f"\nFinished: {output.outputs[0].finish_reason}")


parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct")
engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs.from_cli_args(parser.parse_args()))
try:
    asyncio.run(main(engine))
finally:
    engine.shutdown()
