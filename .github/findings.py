"""Draws the README's figure from the recorded study: python .github/findings.py"""

from pathlib import Path

from vlm_culture import Audit
from vlm_culture.studies.retrieval.headlines import plot_top_countries

ties = Audit(only="retrieval", measure=False).result("ties")
chart = plot_top_countries(ties.table)
footer = f"{ties.provenance.filter_by_rows(chart.rows).format_caption()} {ties.provenance.caveat}"
Path(__file__).with_suffix(".png").write_bytes(chart.render(footer, ("png",))["png"])
