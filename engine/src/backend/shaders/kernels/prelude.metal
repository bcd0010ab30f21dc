// The only text that Metal compiles and the emulator does not: there, these pointers check their bounds.

#include <metal_stdlib>
using namespace metal;

#define IN(T) device const T*
#define OUT(T) device T*
#define SHARED(T) threadgroup T*
#define WORD_AT(bytes, index) ((device const uint*)(bytes))[index]
#define SHARED_FLOATS(name, count) threadgroup float name[count]
