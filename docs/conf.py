"""Sphinx's settings, for `nox -s docs`.

The site is built from the root of the repository, so that every link is the same as in the Markdown files. The README
is the home page, and its table of the pages gives the site's menu.
"""

import pathlib
import re
import shutil

project = "cudalink"
extensions = ["myst_parser", "sphinx_copybutton"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "AGENTS.md", "docs/*.md", "docs/*/*.md"]
myst_heading_anchors = 4
# Text such as --arch has to stay as it is written.
smartquotes = False

html_theme = "furo"
html_title = "cudalink"
html_copy_source = False
html_show_copyright = False
html_use_index = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
# The button copies a command without its prompt and its output.
copybutton_prompt_text = r"\$ |>>> |\.\.\. "
copybutton_prompt_is_regexp = True
copybutton_line_continuation_character = "\\"


def add_menu(app, page, source):
    """Append a section of the menu to the README for each row of its table of the pages."""
    if page == root_doc:
        table = source[0].partition("\n## The manual\n")[2].partition("\n## ")[0]
        for part, links in re.findall(r"(?m)^\| (\w+) \| (\[.*) \|$", table):
            pages = "\n".join(re.findall(r"\]\((\S+)\.md\)", links))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part}\n\n{pages}\n```\n"


def add_index_page(app, error):
    if error is None:
        shutil.copy(pathlib.Path(app.outdir, f"{root_doc}.html"), pathlib.Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_menu)
    app.connect("build-finished", add_index_page)
