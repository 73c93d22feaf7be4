project:
  type: website
  output-dir: _docs

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    html-math-method: mathml  # needs no script from elsewhere, so the site works offline
    code-overflow: wrap
    tbl-colwidths: false  # the browser sizes columns by content
    filters: [site.lua]
    grid:
      body-width: 1060px  # 120 columns of code

website:
  title: braintl
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/01_your_study.ipynb
          - guides/02_choosing_a_protocol.ipynb
          - guides/03_reading_the_report.ipynb
          - guides/04_cluster.ipynb
          - guides/05_formats.ipynb
          - guides/06_thesis_data.ipynb
          - guides/07_command_line.ipynb
          - guides/10_voxels.ipynb
          - guides/11_continuous_outcomes.ipynb
          - guides/12_maps.ipynb
          - guides/13_signatures.ipynb
          - guides/14_searchlight.ipynb
          - guides/09_contributing.ipynb
      - section: The book
        contents:
          - book/00_map.ipynb
          - section: fMRI data
            contents: book/01_fmri_data/*.ipynb
          - section: Atlases
            contents: book/02_atlas/*.ipynb
          - section: The Structured MLP
            contents: book/03_structured_mlp/*.ipynb
          - section: The CNN baseline
            contents: book/04_cnn_baseline/*.ipynb
          - section: Generalised CCA
            contents: book/05_gcca/*.ipynb
          - book/06_hpca.ipynb
          - book/07_shpca.ipynb
          - section: Baselines
            contents: book/08_baselines/*.ipynb
          - section: The default method
            contents: book/09_default_method/*.ipynb
          - section: Evaluation
            contents: book/10_evaluation/*.ipynb
          - section: Experiments
            contents: book/11_experiments/*.ipynb
      - guides/08_api_reference.ipynb
      - section: Benchmarks
        contents: benchmarks/*.ipynb
      - section: Implementation
        contents: reference/**
