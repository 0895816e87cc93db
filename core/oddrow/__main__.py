from oddrow.cli.main import run

run()
