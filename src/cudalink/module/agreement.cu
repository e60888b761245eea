// The kernels with which agreement.py compares the results of two variants. They take arrays of any kind of number as
// bytes, so one compile serves every dtype, and they need no header.

typedef unsigned long long Bits;

// How an element is stored. An integer has no exponent bits.
struct Format {
    int bytes, exponent_bits, fraction_bits, is_signed;

    __device__ Bits load(const unsigned char *array, Bits index) const {
        Bits bits = 0;
        for (int byte = 0; byte < bytes; ++byte) bits |= Bits(array[index * bytes + byte]) << 8 * byte;
        return bits;
    }
    __device__ int exponent(Bits bits) const { return bits >> fraction_bits & top_exponent(); }
    __device__ int top_exponent() const { return (1 << exponent_bits) - 1; }
    __device__ bool is_normal(Bits bits) const { return 0 < exponent(bits) && exponent(bits) < top_exponent(); }
    // Returns half of a float, if that is still a normal number. Any other value stays as it is.
    __device__ Bits halved(Bits bits) const {
        const Bits half = bits - (1ull << fraction_bits);
        return is_normal(bits) && is_normal(half) ? half : bits;
    }

    __device__ double value(Bits bits) const {
        const int unused = 64 - 8 * bytes;
        if (!exponent_bits) return is_signed ? double((long long)(bits << unused) >> unused) : double(bits);
        const Bits one = 1ull << fraction_bits, fraction = bits & (one - 1);
        const int power = max(exponent(bits), 1) - top_exponent() / 2 - fraction_bits;
        double size = ldexp(double(exponent(bits) ? one | fraction : fraction), power);
        // float8_e4m3fn, the one format with four exponent bits, has no infinity and only one NaN.
        if (exponent(bits) == top_exponent() && (exponent_bits != 4 || fraction == one - 1))
            size = __longlong_as_double(fraction ? 0x7ff8ull << 48 : 0x7ffull << 52);
        return bits >> (8 * bytes - 1) ? -size : size;
    }
};

#define FOR_EACH(index) \
    for (Bits index = blockIdx.x * Bits(blockDim.x) + threadIdx.x; index < count; index += Bits(gridDim.x) * blockDim.x)
#define FORMAT int bytes, int exponent_bits, int fraction_bits, int is_signed

// Counts the elements that a variant has changed, then the normal floats among those, and then adds up their exponents.
// The variant has started from the halved values of `before`. With no `before`, every element counts.
__global__ void survey(const unsigned char *after, const unsigned char *before, Bits count, Bits *sums, FORMAT) {
    const Format format = {bytes, exponent_bits, fraction_bits, is_signed};
    Bits own[3] = {};
    FOR_EACH(index) {
        const Bits bits = format.load(after, index);
        if (before && bits == format.halved(format.load(before, index))) continue;
        own[0] += 1;
        own[1] += format.is_normal(bits);
        own[2] += format.is_normal(bits) ? format.exponent(bits) : 0;
    }
    for (int sum = 0; sum < 3; ++sum)
        if (own[sum]) atomicAdd(sums + sum, own[sum]);
}

// Finds the largest difference, as a fraction of the two values or of the typical value, whichever is the largest.
__global__ void compare(const unsigned char *a, const unsigned char *b, Bits count, Bits *worst, double typical, FORMAT) {
    const Format format = {bytes, exponent_bits, fraction_bits, is_signed};
    double largest = 0;
    FOR_EACH(index) {
        const Bits bits_a = format.load(a, index), bits_b = format.load(b, index);
        if (bits_a == bits_b) continue;
        const double x = format.value(bits_a), y = format.value(bits_b);
        if (x != x && y != y) continue;
        const double difference = fabs(x - y) / fmax(fmax(fabs(x), fabs(y)), typical);
        // A NaN here comes from a NaN or an infinity on one side. Two large integers may round to the same double.
        largest = fmax(largest, difference != difference ? 1e300 : fmax(difference, exponent_bits ? 0 : 1e-20));
    }
    // Doubles that are not negative have the same order as their bits.
    if (largest) atomicMax(worst, Bits(__double_as_longlong(largest)));
}

__global__ void halve(unsigned char *array, Bits count, FORMAT) {
    const Format format = {bytes, exponent_bits, fraction_bits, is_signed};
    FOR_EACH(index) {
        const Bits half = format.halved(format.load(array, index));
        for (int byte = 0; byte < bytes; ++byte) array[index * bytes + byte] = half >> 8 * byte;
    }
}
