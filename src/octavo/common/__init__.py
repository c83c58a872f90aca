"""What every package may use: logging, checks, suggestions and limited subprocesses."""
