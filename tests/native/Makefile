# The C++ on its own: `make -f tests/native/Makefile sanitize aarch64`, from the root.
SIMD := $(shell ls -S csrc/*/*.simd.cpp)
PLAIN := $(filter-out $(SIMD),$(wildcard csrc/*/*.cpp tests/native/*.cpp))
HEADERS := $(wildcard csrc/*/*.h tests/native/*.h)
FLAGS := -std=c++17 -Icsrc -fopenmp -ffp-contract=off -Wall -Wextra -Werror
ISAS := $(if $(findstring x86_64,$(shell $(CXX) -dumpmachine)),AVX512 AVX2) BASELINE

.PHONY: sanitize aarch64

# $(call objects,target,isas): a *.simd.cpp file is compiled once for each instruction set.
objects = $(foreach isa,$(2),$(SIMD:%.cpp=build/$(1)/$(isa)/%.o)) $(PLAIN:%.cpp=build/$(1)/PLAIN/%.o)

SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
COMPILE_sanitize = $(CXX) $(SANITIZE) -Og -g1
# Some warnings appear only at the optimisation level of a release.
COMPILE_aarch64 = aarch64-linux-gnu-g++ -O3 -Wno-psabi

define rule
build/$(1)/$(2)/%.o: %.cpp $(HEADERS)
	@mkdir -p $$(@D)
	$$(COMPILE_$(1)) $$(FLAGS) -DGRAPHFUSE_$(2) -c $$< -o $$@
endef
$(foreach target,sanitize aarch64,\
  $(foreach isa,$(ISAS) PLAIN,$(eval $(call rule,$(target),$(isa)))))

build/sanitize/BASELINE/%.o: FLAGS += -DGRAPHFUSE_VECTOR_BYTES=64 -Wno-psabi
sanitize: $(call objects,sanitize,$(ISAS))
	$(CXX) -fopenmp $(SANITIZE) $^ -o build/sanitize/check
	OMP_WAIT_POLICY=passive build/sanitize/check

aarch64: $(call objects,aarch64,BASELINE)
	aarch64-linux-gnu-g++ -fopenmp $^ -o build/aarch64/check
	OMP_WAIT_POLICY=passive qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/check
