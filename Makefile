# Each target makes its own virtual environment and installs what it needs.
PYTHON ?= python3
# The torch that is installed there. Any from 2.4 on will do: `make test TORCH=torch`.
TORCH ?= torch==2.13.0
NATIVE := $(shell find csrc -type f -not -name '*.md') setup.py pyproject.toml
PYTEST := OMP_WAIT_POLICY=passive .venv-test/bin/pytest -n auto --maxprocesses 4
BENCH := .venv-test/bin/pytest --benchmark-quiet --benchmark-json
MODELS := bench/test_bench_models.py

# Installs skip the byte-compiling of torch, so that only what is imported gets compiled, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-compiled lint bench bench-models clean
.PRECIOUS: .venv-%/created

demo: .venv-demo/installed
	.venv-demo/bin/graphfuse demo

test: .venv-test/installed
	$(PYTEST) --dist loadfile -m "not compiles and not slow" $(ARGS)

# Inductor, ONNX, subprocesses, the GPU's tests on a stand-in, and the rehearsal of its report.
test-slow: .venv-test/installed
	$(PYTEST) --dist loadfile -m slow $(ARGS)

# Compiles the Triton kernels for GPUs that need not be there, then runs and inspects that code.
test-compiled: .venv-test/installed
	TRITON_INTERPRET=0 $(PYTEST) tests/compiled
	$(PYTEST) --dist loadgroup -m compiles tests/triton_backend

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/clang-format --dry-run --Werror $(shell find csrc -type f -not -name '*.md') \
		$(shell find tests bench -name '*.cpp' -o -name '*.[ch]')

bench: .venv-test/installed
	@mkdir -p results
	$(BENCH) results/bench.json bench --ignore $(MODELS) $(ARGS)
	.venv-test/bin/python bench/report.py results/bench.json

# Whole models, with torch's allocator as users have it.
bench-models: .venv-test/installed
	@mkdir -p results
	THP_MEM_ALLOC_ENABLE=0 $(BENCH) results/models.json $(MODELS) $(ARGS)
	.venv-test/bin/python bench/report.py results/models.json

.venv-%/created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile '$(TORCH)'
	touch $@

.venv-demo/installed: .venv-demo/created $(NATIVE) $(shell find python kernels -name '*.py')
	$(@D)/bin/pip install --quiet .
	touch $@

# DGL is only read from, and its own requirements would replace torch. It lacks wheels for some
# platforms, where its tests are skipped.
.venv-test/installed: .venv-test/created $(NATIVE)
	$(@D)/bin/pip install --quiet --no-compile --editable '.[test,lint]'
	-$(@D)/bin/pip install --quiet --no-compile --no-deps dgl==1.1.3
	touch $@

clean:
	rm -rf .venv-demo .venv-test build dist results
	find python -name '*.so' -delete
