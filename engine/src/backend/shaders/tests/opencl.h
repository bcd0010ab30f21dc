// Stands in for Metal's standard library, so that clang parses the shaders as C++ for OpenCL and checks their address
// spaces. It only declares what they use.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define threadgroup __local
#define thread __private

#define FLT_MAX __FLT_MAX__
#define INFINITY __builtin_inff()

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef uint uint3 __attribute__((ext_vector_type(3)));

namespace metal {

struct ulong2 {
    ulong2(ulong, ulong);
};

template <class To, class From>
To as_type(From);

uint min(uint, uint);
int min(int, int);
float min(float, float);
uint max(uint, uint);
int max(int, int);
float max(float, float);
float exp(float);
float log(float);
float sqrt(float);
bool isnan(float);
uint popcount(uint);

namespace precise {
float tanh(float);
}

enum class mem_flags { mem_threadgroup };
void threadgroup_barrier(mem_flags);
void simdgroup_barrier(mem_flags);

float simd_sum(float);
float simd_max(float);
uint simd_min(uint);

template <class T>
struct Matrix {
    T elements[2];
};
typedef Matrix<float> simdgroup_float8x8;
typedef Matrix<half> simdgroup_half8x8;

template <class T, int SIZE>
Matrix<T> make_filled_simdgroup_matrix(T);
void simdgroup_load(thread Matrix<float>&, const threadgroup float*, ulong);
void simdgroup_load(thread Matrix<float>&, const threadgroup float*, ulong, ulong2, bool);
void simdgroup_load(thread Matrix<half>&, const device half*, ulong, ulong2, bool);
void simdgroup_store(Matrix<float>, threadgroup float*, ulong);
void simdgroup_multiply(thread Matrix<float>&, Matrix<float>, Matrix<float>);
void simdgroup_multiply_accumulate(thread Matrix<float>&, Matrix<float>, Matrix<float>, Matrix<float>);
void simdgroup_multiply_accumulate(thread Matrix<float>&, Matrix<float>, Matrix<half>, Matrix<float>);

}
