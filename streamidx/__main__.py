from streamidx.cli import run

run()
