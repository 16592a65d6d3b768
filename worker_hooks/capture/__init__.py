"""What is recorded, in terms that no framework owns: module calls, parameters, collectives and steps."""
