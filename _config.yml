title: Cultural bias in vision-language models  # a build puts the study's title here
author: the vlm-culture maintainers
copyright: "2027"
only_build_toc_files: true
execute:
  execute_notebooks: "off"  # papermill has run them
bibtex_bibfiles: [book/references.bib]
parse:
  myst_enable_extensions: [colon_fence, deflist]  # no maths, which would load MathJax from a third party
html:
  use_multitoc_numbering: false
sphinx:
  config:
    # Jupyter Book's own list, without Thebe, which names a third party on every page.
    extensions:
      [sphinx_togglebutton, sphinx_copybutton, myst_nb, jupyter_book, sphinx_external_toc, sphinx_design,
       sphinx_book_theme, sphinx_comments, sphinxcontrib.bibtex]
    bibtex_reference_style: author_year
    html_theme_options: {navbar_persistent: []}  # else a second header takes the phone's menu button
    html_context: {default_mode: auto}
    html_css_files: [book.css]
    html_js_files: [navigation.js]
    html_static_path: [book/_static]
    html_favicon: book/_static/favicon.svg
    myst_heading_anchors: 3
    nb_merge_streams: true
    nb_code_prompt_show: Show code
    nb_code_prompt_hide: Hide code
