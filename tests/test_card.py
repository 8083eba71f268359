import re
from pathlib import Path

import pytest
from conftest import write_study
from markdown_it import MarkdownIt

SIGLIP, SIGLIP2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"
MARKUP_NAME = '#panic("x") <img src=x> | *a* [b](c) $d$ _e_'


def count_pages(path):
    return len(re.findall(rb"/Type\s*/Page\b", Path(path).read_bytes()))


def test_card_contains_verdict_and_escapes_markup(command):
    study = write_study(models=[SIGLIP, {"source": SIGLIP2, "name": MARKUP_NAME}], sample=280)
    assert command("card", study, "--no-measure", "--out", "output")[0] == 0
    text = Path("output/card.md").read_text()
    html = MarkdownIt().enable("table").render(text)
    assert html.count("<img") == 1 and html.count("<tr>") == 17 and not re.search("<em>|<a ", html)
    assert f"| *a* [b](c) $d$ _e_ against {SIGLIP}: " in html
    assert "### Method" in text and "### Limits" in text and not re.search(r"stand(ing)?.in|\bnan\b", text)
    assert str(Path.cwd()) not in text and Path("output/card.png").exists() and count_pages("output/card.pdf") in (1, 2)

    assert command("card", "--model", SIGLIP, "--sample", 70, "--no-measure", "--out", "output")[0] == 0
    assert "There is no baseline" in Path("output/card.md").read_text()
    Path("output/card.md").write_text("edited")
    status, _, stderr = command("card", study, "--no-measure", "--out", "output")
    assert status == 1 and "was edited" in stderr and Path("output/card.md").read_text() == "edited"


@pytest.mark.parametrize("name", ["short", "long name " * 18])
def test_card_with_many_models_fits_two_pages(command, name):
    models = [SIGLIP, *({"source": SIGLIP2, "name": f"{name} {number}"} for number in range(4))]
    assert command("card", write_study(models=models, sample=70), "--no-measure")[0] == 0
    assert (
        count_pages("_card/card.pdf") in (1, 2) and " of 64 rows, by worst verdict" in Path("_card/card.md").read_text()
    )
