"""The routes for operators: metrics and adapters."""
