"""The site's settings for Sphinx. The pages are plain Markdown, which also reads well in git."""

import re
from importlib.metadata import version as installed_version

project = "fcil"
release = installed_version("fcil")
extensions = ["myst_parser", "sphinx_copybutton"]
source_suffix = {".md": "markdown"}
myst_heading_anchors = 4
smartquotes = False  # They would turn the two hyphens of an option into a dash.
html_show_search_summary = False  # A browser cannot fetch those from a folder.
html_theme = "furo"
html_title = f"fcil {release}"
html_static_path = ["theme"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False


def add_navigation(_app, page, source):
    """Make the sidebar from the index page, so that no page needs Sphinx's own syntax."""
    if page != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        title = section.splitlines()[0]
        pages = "\n".join(re.findall(r"^- \[.+?\]\((.+?)\.md\)", section, re.MULTILINE))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_navigation)
