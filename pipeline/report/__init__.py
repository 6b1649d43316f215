"""`_report.html`: one page with no script and no link, so that it opens anywhere, offline."""

REPORT = "_report.html"
EVALUATION = "_evaluation.json"
