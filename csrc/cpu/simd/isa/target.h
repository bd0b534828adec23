// Macros that compile a region of a file for one instruction set. Every standard header that such a
// region needs is included here, before it. Otherwise an inline function of the standard library
// could be compiled inside the region, and the linker could keep that copy for processors that lack
// the instructions.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cpu/simd/isa/isa.h"

#define CTX2LORA_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define CTX2LORA_BEGIN_TARGET(features) \
  CTX2LORA_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CTX2LORA_END_TARGET CTX2LORA_PRAGMA(clang attribute pop)
#else
#define CTX2LORA_BEGIN_TARGET(features) \
  CTX2LORA_PRAGMA(GCC push_options) CTX2LORA_PRAGMA(GCC target(features))
#define CTX2LORA_END_TARGET CTX2LORA_PRAGMA(GCC pop_options)
#endif

#define CTX2LORA_INLINE inline __attribute__((always_inline))
#define CTX2LORA_INLINED __attribute__((always_inline))  // for lambdas
#define CTX2LORA_NO_UNROLL _Pragma("GCC unroll 1")
#define CTX2LORA_UNROLL _Pragma("GCC unroll 24")
