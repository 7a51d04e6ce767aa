from gemmgen.cli.main import main

main(prog_name="gemmgen")
