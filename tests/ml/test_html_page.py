"""The pieces that every report's page is made of."""

import re

from ndspark.ml import html_page
from ndspark.ml.html_page import TableCell

MARKUP = '</title></td><script>alert("ran")</script>&amp;'


def test_text_stays_text_wherever_it_is_put():
    sections = [
        html_page.heading(MARKUP),
        html_page.paragraph(MARKUP),
        html_page.table([MARKUP, "b"], [[MARKUP, TableCell(MARKUP, note=MARKUP)]]),
    ]
    page = html_page.document(MARKUP, sections, css_class="mine", style="")
    assert "<script" not in page
    assert page.count(html_page.escape(MARKUP)) == 7


def test_the_base_style_touches_only_the_pages_own_element():
    page = html_page.document("title", [], css_class="mine", style="")
    style = re.search("<style>(.*)</style>", page, re.DOTALL)[1]
    selectors = [text.strip() for text in re.findall(r"([^{}]+)\{", style)]
    assert all(selector.startswith((".ndspark", "@media")) for selector in selectors)
    assert '<div class="ndspark mine ' in page
