from tabgrow.cli import run_program

run_program()
