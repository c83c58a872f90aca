"""A package, so that the browser, whose event loop would break `asyncio.run`, closes before other tests start."""
