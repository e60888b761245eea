"""nvcc's flags, which the command line and `ProgramOptions.from_flags` both read.

The files, in reading order:

- table.py: the table of flags, which says what each flag does.
- reading.py: reads a list of words against that table, and gives a Command.
- command.py: the Command, and the architectures that it asks for.
- program_options.py: turns a list of flags into the fields of one `ProgramOptions`.
"""
