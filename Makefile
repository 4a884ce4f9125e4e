BIN := .venv/bin

.PHONY: demo test test-slow lint docs install

demo: install
	$(BIN)/keras-ese demo

# Each test process gets one core, so splitting an operation between threads would only add waiting.
PYTEST := TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=2 $(BIN)/pytest \
	--numprocesses 2 --dist loadgroup --no-loadscope-reorder

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

# The second step is a separate make, because the first can delete .venv/installed.
install:
	@scripts/ensure_venv.sh
	@$(MAKE) --no-print-directory --silent .venv/installed

.venv/installed: setup.cfg constraints.txt
	@echo "Installing keras-ese and its dependencies into .venv."
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python \
		--constraints constraints.txt --editable ".[test]"
	touch $@
