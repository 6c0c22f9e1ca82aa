"""`report.html`: one page with no script and no outside file, made from a run folder."""
