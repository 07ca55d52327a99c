"""The site: sphinx-build -W docs build/site"""

project = "kpnn2_pyg"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False

myst_heading_anchors = 4
default_role = "py:obj"
autodoc_typehints = "description"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_use_rtype = False
