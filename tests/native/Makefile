# The C++ on its own: `make -f tests/native/Makefile sanitize warnings aarch64`, from the root.
SOURCES := $(filter-out csrc/api.cpp,$(shell find csrc -name '*.cpp')) tests/native/check.cpp
HEADERS := $(shell find csrc -name '*.h') csrc/api.cpp
FLAGS := -std=c++17 -Icsrc -fopenmp -ffp-contract=off -Wall -Wextra -Werror
objects = $(SOURCES:%.cpp=build/$(1)/%.o)

.PHONY: sanitize warnings aarch64

SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
build/sanitize/csrc/isa_baseline.o: FLAGS += -DGRAPHFUSE_VECTOR_BYTES=64 -Wno-psabi
build/sanitize/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SANITIZE) -Og -g1 -c $< -o $@
sanitize: $(call objects,sanitize)
	$(CXX) -fopenmp $(SANITIZE) $^ -o build/sanitize/check
	OMP_WAIT_POLICY=passive build/sanitize/check

# Some warnings appear only at the optimisation level of a release.
build/warnings/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O3 -c $< -o $@
warnings: $(call objects,warnings)

build/aarch64/%.o: %.cpp $(HEADERS)
	@mkdir -p $(@D)
	aarch64-linux-gnu-g++ $(FLAGS) -O3 -c $< -o $@
aarch64: $(call objects,aarch64)
	aarch64-linux-gnu-g++ -fopenmp $^ -o build/aarch64/check
	OMP_WAIT_POLICY=passive qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/check
