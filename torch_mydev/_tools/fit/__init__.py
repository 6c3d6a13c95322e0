"""`mydev fit`: a dry run of a program, and its report. See Note [A dry run] and docs/fit.md."""
