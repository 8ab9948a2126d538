name: bitexp
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # `python -m bitexp` runs the project's own copy, so only its dependencies are installed.
  - pip:
      - cloudpickle>=3.0
      - filelock>=3.16
      - huggingface-hub>=0.30
      - jinja2>=3.1
      - lightning>=2.5.2
      - llvmlite>=0.45
      - matplotlib>=3.9
      - mlflow>=3.11.1
      - mlxtend>=0.23
      - numba>=0.62
      - numpy>=2.0
      - optuna>=4.2
      - pandas>=2.2.2
      - pillow>=10.3
      - platformdirs>=4
      - psutil>=5.9.4
      - pydantic>=2.10
      - pyyaml>=6
      - safetensors>=0.4.5
      - scikit-learn>=1.6
      - scipy>=1.14
      - threadpoolctl>=3.5
      - timm>=1.0.15
      - torch>=2.9
      - torchvision>=0.24
      - tqdm>=4.66
