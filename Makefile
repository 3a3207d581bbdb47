.PHONY: setup demo test lint peer minio pins

BIN := .venv/bin
INSTALLED := .venv/.installed

setup: $(INSTALLED)

$(INSTALLED): requirements.txt pyproject.toml
	scripts/make-venv
	touch $@

demo: setup
	$(BIN)/stoker train tiny steps=800 run.project=demo \
		"data.path=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')/*.py" "sample.prompt=def "

test: setup
	$(BIN)/pytest -n auto --maxprocesses 4

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PyTorch, transformers, Lightning and other trackers: the independent reference of some tests, and the peer of the benchmarks.
peer: .venv-peer/.installed

.venv-peer/.installed: requirements-peer.txt
	python3 -m venv .venv-peer
	.venv-peer/bin/pip install -qq -r requirements-peer.txt
	touch $@

# The S3 server of the tests, from conda-forge.
minio: .venv-minio/bin/minio

.venv-minio/bin/minio:
	micromamba create -q -y -p "$(CURDIR)/.venv-minio" -c conda-forge minio-server

pins:
	uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--generate-hashes --no-header --no-annotate --quiet -o requirements.txt
