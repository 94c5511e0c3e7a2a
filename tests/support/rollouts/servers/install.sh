#!/usr/bin/env bash
# Usage: install.sh FOLDER. Makes an environment in which vLLM serves on an x86-64 CPU with AVX2. It needs g++, about
# ten minutes and 4 GB. The published wheel has only GPU kernels, so those that a dense model with a head size of 64
# needs are compiled from the source distribution. The result is right and slow: it is for tests, never for timing.
set -euo pipefail
version=0.32.0
"${PYTHON:-python3}" -m venv "$1"
cd "$1"
folder=$PWD
python=$folder/bin/python
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
pip() { "$python" -m pip --quiet "$@"; }

pip install torch==2.13.0 setuptools setuptools-scm setuptools-rust wheel cmake ninja jinja2 packaging regex numpy
VLLM_VERSION_OVERRIDE=$version VLLM_TARGET_DEVICE=empty \
    pip download --no-deps --no-build-isolation --no-binary vllm "vllm==$version"
tar xf "vllm-$version.tar.gz"
pip install --requirement "vllm-$version/requirements/common.txt" numba==0.65.0
pip install --no-deps "vllm==$version"

cd "vllm-$version/csrc/cpu"
sed -i -E 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64]/; s/^(HEAD_DIMS_16|ISA_FOR_FP8) = .*/\1 = []/' \
    generate_cpu_attn_dispatch.py
"$python" generate_cpu_attn_dispatch.py
compile=(
    g++ -std=gnu++20 -O2 -DNDEBUG -w -fPIC -fopenmp -mf16c -mavx2 -mfma
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C
    -I.. "-I$site/torch/include" "-I$site/torch/include/torch/csrc/api/include" "-I$headers"
)
echo '#include <torch/all.h>' > all.h
"${compile[@]}" -x c++-header all.h
for name in cpu_attn torch_bindings utils cpu_isa spec_decode_utils sampling_kernels activation layernorm pos_encoding; do
    "${compile[@]}" -include all.h -c "$name.cpp"
done

# The bindings name every kernel, so each one that was left out becomes a function that raises.
libraries=(-fopenmp "-L$site/torch/lib" -ltorch -ltorch_cpu -lc10 "-Wl,-rpath,$site/torch/lib")
g++ -shared ./*.o "${libraries[@]}" -o partial.so
echo '#include <stdexcept>' > missing.cpp
ldd -r partial.so 2>&1 |
    awk '/undefined symbol: _Z/ {print "extern \"C\" void " $3 "() { throw std::runtime_error(\"not built\"); }"}' |
    sort -u >> missing.cpp
g++ -shared -fPIC missing.cpp ./*.o "${libraries[@]}" -o kernels.so

# In this release, the CPU's slot mapping expects a block size that its caller no longer passes.
sed -i -E '1,40 { /^    block_size: int,|BLOCKS_PER_KV_BLOCK/d; s/^        block_size,/        KV_CACHE_BLOCK_SIZE,/ }' \
    "$site/vllm/utils/cpu_triton_utils.py"

# vLLM chooses among these names by the CPU. The last one tells the Makefile that the installation is complete.
for name in _C _C_AVX512 _C_AVX2; do
    cp kernels.so "$site/vllm/$name.abi3.so"
done
