from lstmdbg.cli import main

main(prog_name="lstmdbg")
