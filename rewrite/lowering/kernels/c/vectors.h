#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <tgmath.h>

// A block of a product keeps SUMS vectors in registers, at most MOST_ACROSS of them in a row.
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, SUMS = 16, MOST_ACROSS = 4 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, SUMS = 12, MOST_ACROSS = 2 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, SUMS = 16, MOST_ACROSS = 4 };
#else
enum { VECTOR_BYTES = 16, SUMS = 8, MOST_ACROSS = 2 };
#endif
#if DOUBLE
typedef double real;
typedef int64_t flag;
enum { MANTISSA = 52, BIAS = 1023, EXP_TERMS = 13, LOG_TERMS = 10 };
#else
typedef float real;
typedef int32_t flag;
enum { MANTISSA = 23, BIAS = 127, EXP_TERMS = 6, LOG_TERMS = 4 };
#endif
enum { LANES = VECTOR_BYTES / sizeof(real) };
#define VECTOR(type) __attribute__((vector_size(LANES * sizeof(type)), aligned(sizeof(type))))
typedef real reals VECTOR(real);
typedef flag flags VECTOR(flag);  // all ones for true
typedef int64_t integers VECTOR(int64_t);
typedef float floats VECTOR(float);
typedef uint32_t words VECTOR(uint32_t);
#define INLINE static inline __attribute__((always_inline))
#define CONVERT __builtin_convertvector
#define UNROLL _Pragma("GCC unroll 16")
#define EACH_LANE for (int l = 0; l < LANES; l++)
#define ACROSS(n) ((n) / LANES % MOST_ACROSS == 0 ? MOST_ACROSS : (n) / LANES % 2 == 0 ? 2 : 1)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define DOWN(across, rows) LEAST(LEAST(SUMS / (across), 8), rows)
#define EACH_SUM UNROLL for (int r = 0; r < down; r++) UNROLL for (int c = 0; c < across; c++)
// Blocks of rows in two sizes that differ by one, so that none is short. Unrolling makes `rows` a constant in each.
#define BLOCKS(n) ((n + down - 1) / down)
#define IN_TALLER(n) (n % BLOCKS(n) * (n / BLOCKS(n) + 1))
#define EACH_BLOCK(n) UNROLL for (int taller = 1; taller >= 0; taller--) \
    for (long top = taller ? 0 : IN_TALLER(n), rows = n / BLOCKS(n) + taller; top < (taller ? IN_TALLER(n) : n); top += rows)
INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE reals all_reals(real x) { return x - (reals){0}; }
INLINE flags all_flags(int x) { return (flags){0} - (x != 0); }
INLINE integers all_integers(int64_t x) { return (integers){0} + x; }
INLINE flags lane_numbers(void) {
    flags x = {0};
    UNROLL EACH_LANE x[l] = l;
    return x;
}
INLINE reals where_reals(flags m, reals a, reals b) { return (reals)(((flags)a & m) | ((flags)b & ~m)); }

// Left alone, GCC may load a vector again for each row of a block of sums, and the loads then limit a product.
#if defined(__AVX__)
#define IN_REGISTER(x) ({ __typeof__(x) held = x; __asm__("" : "+v"(held)); held; })
#else
#define IN_REGISTER(x) x
#endif

// Windows overlap, and the compiler would keep what they share in registers that the sums need.
#define LOAD_AFRESH __asm__ volatile("" ::: "memory")

// Each lane beside the one whose number differs in some bits.
#define SWAPPED(x, bits) ({ __typeof__(x) swapped = x; UNROLL EACH_LANE swapped[l] = x[l ^ bits]; swapped; })

// The first n entries of p[0], p[step], ... Nothing beyond them is touched, and the other lanes read as zero.
#if defined(__AVX512F__) && !DOUBLE
#define MASKED(type) (sizeof(type) == 4)
#define LOAD_MASKED(x, p, n) {                                                                    \
    floats bits = __builtin_ia32_loadups512_mask((const float *)p, (floats){0}, (1 << (n)) - 1); \
    memcpy(&x, &bits, least(sizeof x, sizeof bits)); }
#define STORE_MASKED(p, x, n) {                       \
    floats bits;                                      \
    memcpy(&bits, &x, least(sizeof x, sizeof bits));  \
    __builtin_ia32_storeups512_mask((float *)p, bits, (1 << (n)) - 1); }
#else
#define MASKED(type) 0
#define LOAD_MASKED(x, p, n) ;
#define STORE_MASKED(p, x, n) ;
#endif
// Lane `l` takes entry `pick` of two vectors that lie end to end.
#ifdef __clang__
#define PICKED(a, b, whole, pick) ({                                                         \
    __typeof__(b) low = a, high = b, picked = b;                                             \
    UNROLL EACH_LANE picked[l] = (pick) < LANES ? low[(pick) % LANES] : high[(pick) % LANES]; \
    picked; })
#else
#define PICKED(a, b, whole, pick) ({   \
    whole picks VECTOR(whole) = {0};   \
    UNROLL EACH_LANE picks[l] = pick;  \
    __builtin_shuffle(a, b, picks); })
#endif
// The even entries of two vectors, the second of which may start one entry early.
#define EVERY_OTHER(a, b, early, whole) PICKED(a, b, whole, 2 * l + (2 * l < LANES ? 0 : early))
#define ACCESS(name, type, whole, kind, decode, encode)                     \
    typedef type name##_t;                                                  \
    typedef type raw_##name VECTOR(type);                                   \
    INLINE kind from_##name(raw_##name x) { return decode; }                \
    INLINE raw_##name to_##name(kind x) { return encode; }                  \
    INLINE kind load_##name(const type *p, long step, long n) {             \
        raw_##name x = {0};                                                 \
        if (step == 0) x = *p - x;                                          \
        else if (n == LANES && step == 1) x = *(const raw_##name *)p;       \
        else if (n == LANES && step == -1) {                                \
            raw_##name y = *(const raw_##name *)(p - (LANES - 1));          \
            x = SWAPPED(y, (LANES - 1));                                    \
        }                                                                   \
        else if (n == LANES && step == 2) {                                 \
            raw_##name y = *(const raw_##name *)(p + LANES - 1);            \
            x = EVERY_OTHER(*(const raw_##name *)p, y, 1, whole);           \
        }                                                                   \
        else if (n == LANES) { UNROLL EACH_LANE x[l] = p[l * step]; }       \
        else if (MASKED(type) && step == 1) LOAD_MASKED(x, p, n)            \
        else if (MASKED(type) && step == 2) {                               \
            raw_##name y = x;                                               \
            LOAD_MASKED(x, p, most(0, least(2 * n - 1, LANES)))             \
            LOAD_MASKED(y, (p + LANES), most(0, 2 * n - 1 - LANES))         \
            x = EVERY_OTHER(x, y, 0, whole);                                \
        }                                                                   \
        else for (int l = 0; l < n; l++) x[l] = p[l * step];                \
        return from_##name(x);                                              \
    }                                                                       \
    INLINE void store_##name(type *p, long step, long n, kind value) {      \
        raw_##name x = to_##name(value);                                    \
        if (step == 0) *p = x[0];                                           \
        else if (n == LANES && step == 1) *(raw_##name *)p = x;             \
        else if (n == LANES) { UNROLL EACH_LANE p[l * step] = x[l]; }       \
        else if (MASKED(type) && step == 1) STORE_MASKED(p, x, n)           \
        else for (int l = 0; l < n; l++) p[l * step] = x[l];                \
    }

// Each round swaps the two corners off the diagonal, in squares of one size.
#define SWAP_CORNERS(x, half) UNROLL for (int k = 0; k < LANES; k++) if (half < LANES && !(k & half)) { \
    reals a = x[k], b = x[k + half];                                                                    \
    x[k] = PICKED(a, b, flag, l & half ? LANES + l - half : l);                                         \
    x[k + half] = PICKED(a, b, flag, l & half ? LANES + l : l + half); }
INLINE void transpose(reals *x) { SWAP_CORNERS(x, 1) SWAP_CORNERS(x, 2) SWAP_CORNERS(x, 4) SWAP_CORNERS(x, 8) }

INLINE words where_words(words m, words a, words b) { return (a & m) | (b & ~m); }

INLINE words bfloat16_bits(floats x) {
    words bits = (words)x;
    return where_words((words)(x != x), bits | 0x400000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE floats float16_value(words half) {
    words size = (half & 0x7fff) << 13, finite = (words)((floats)size * 0x1p112f);
    return (floats)((half & 0x8000) << 16 | where_words((words)(size >= 0x0f800000), size | 0x7f800000, finite));
}

// A subnormal is rounded by adding one half, whose last place is worth the smallest 16-bit float.
INLINE words float16_bits(floats x) {
    words size = (words)x & 0x7fffffff, subnormal = (words)((floats)size + 0.5f) - 0x3f000000;
    words normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    words beyond = 0x7c00 | ((words)(size > 0x7f800000) & 0x200);
    words finite = where_words((words)(size < 0x38800000), subnormal, normal);
    return ((words)x >> 16 & 0x8000) | where_words((words)(size >= 0x47800000), beyond, finite);
}

ACCESS(float32, float, int32_t, reals, CONVERT(x, reals), CONVERT(x, raw_float32))

ACCESS(float64, double, int64_t, reals, CONVERT(x, reals), CONVERT(x, raw_float64))

ACCESS(bfloat16, uint16_t, uint16_t, reals, CONVERT((floats)(CONVERT(x, words) << 16), reals), CONVERT(bfloat16_bits(CONVERT(x, floats)), raw_bfloat16))

ACCESS(float16, uint16_t, uint16_t, reals, CONVERT(float16_value(CONVERT(x, words)), reals), CONVERT(float16_bits(CONVERT(x, floats)), raw_float16))

ACCESS(boolean, int8_t, int8_t, flags, CONVERT(x != 0, flags), CONVERT(x & 1, raw_boolean))

ACCESS(signed64, int64_t, int64_t, integers, x, x)

ACCESS(signed32, int32_t, int32_t, integers, CONVERT(x, integers), CONVERT(x, raw_signed32))

ACCESS(signed16, int16_t, int16_t, integers, CONVERT(x, integers), CONVERT(x, raw_signed16))

ACCESS(signed8, int8_t, int8_t, integers, CONVERT(x, integers), CONVERT(x, raw_signed8))

ACCESS(unsigned8, uint8_t, uint8_t, integers, CONVERT(x, integers), CONVERT(x, raw_unsigned8))

INLINE flags where_flags(flags m, flags a, flags b) { return (a & m) | (b & ~m); }

INLINE integers where_integers(flags m, integers a, integers b) {
    integers wide = CONVERT(m, integers);
    return (a & wide) | (b & ~wide);
}

// Where first + step * lane is not negative. The step is small, so 32 bits are enough.
INLINE flags not_negative(long first, flag step) {
    return lane_numbers() * step + (flag)most(-(1 << 30), least(first, 1 << 30)) >= 0;
}

INLINE flags first_lanes(long n) { return lane_numbers() < (flag)n; }

INLINE int all_hold(flags m, long n) {
    flag failed = 0;
    for (int l = 0; l < n; l++) failed |= ~m[l];
    return !failed;
}

INLINE flags lt_integers(integers a, integers b) {
    flags m;
    EACH_LANE m[l] = -(a[l] < b[l]);
    return m;
}

INLINE flags eq_integers(integers a, integers b) {
    flags m;
    EACH_LANE m[l] = -(a[l] == b[l]);
    return m;
}

INLINE integers maximum_integers(integers a, integers b) { return where_integers(lt_integers(a, b), b, a); }

INLINE integers minimum_integers(integers a, integers b) { return where_integers(lt_integers(a, b), a, b); }

// Rounds down, as Python does. The divisor is neither 0 nor -1.
INLINE integers floordiv_integers(integers a, integers b) {
    EACH_LANE a[l] = a[l] / b[l] - (a[l] % b[l] != 0 && (a[l] < 0) != (b[l] < 0));
    return a;
}

// These two give x if either is NaN, which is one instruction on x86.
#if defined(__AVX__) && DOUBLE
#define BOUNDED(name, x, bound, test) __asm__("v" name "pd %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound))
#elif defined(__AVX__)
#define BOUNDED(name, x, bound, test) __asm__("v" name "ps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound))
#else
#define BOUNDED(name, x, bound, test) x = where_reals(test, bound, x)
#endif
INLINE reals at_least(reals x, reals bound) { BOUNDED("max", x, bound, x < bound); return x; }
INLINE reals at_most(reals x, reals bound) { BOUNDED("min", x, bound, x > bound); return x; }

// All ones is a NaN.
INLINE reals maximum_reals(reals a, reals b) { return (reals)((flags)at_least(b, a) | (a != a)); }

INLINE reals minimum_reals(reals a, reals b) { return (reals)((flags)at_most(b, a) | (a != a)); }

INLINE reals abs_reals(reals x) { return (reals)((flags)x & ~(flags)all_reals(-0.0)); }

INLINE reals with_sign(reals size, reals sign) { return (reals)((flags)abs_reals(size) | ((flags)sign & (flags)all_reals(-0.0))); }

INLINE reals sqrt_reals(reals x) {
    EACH_LANE x[l] = sqrt(x[l]);
    return x;
}

INLINE reals floor_reals(reals x) {
    reals big = with_sign(all_reals(1L << MANTISSA), x), nearest = x + big - big;
    reals below = with_sign(where_reals(nearest > x, nearest - 1, nearest), x);
    return where_reals(abs_reals(x) < abs_reals(big), below, x);
}

// Splits x as n ln 2 + r, and returns exp(r) - 1 from its Taylor series.
INLINE reals exp_remainder(reals x, flags *n) {
    const real big = 3L << (MANTISSA - 1);
    reals shifted = x * (real)1.4426950408889634 + big, whole = shifted - big;
    reals r = x - whole * (real)0.693145751953125 - whole * (real)1.4286068203094173e-06;
    *n = (flags)shifted - (flags)all_reals(big);
    double coefficient = 1;
    UNROLL for (int k = 2; k <= EXP_TERMS; k++) coefficient /= k;
    reals series = all_reals(coefficient);
    UNROLL for (int k = EXP_TERMS; k > 1; k--) series = series * r + (real)(coefficient *= k);
    return series * r;
}

INLINE reals power_of_two(flags n) { return (reals)((n + BIAS) << MANTISSA); }

// exp(x) for x <= 0, with zero in the place of subnormal results.
INLINE reals weight_reals(reals x) {
    flags n;
    reals rest = exp_remainder(x, &n), scale = power_of_two(n);
    return where_reals(x < (real)((1 - BIAS) * 0.69), (reals){0}, rest * scale + scale);
}

INLINE reals exp_reals(reals x) {
    const real limit = (BIAS + MANTISSA + 2) * 0.7;
    flags n, vanishes = x < -limit;
    reals rest = exp_remainder(where_reals(vanishes, (reals){0}, at_most(x, all_reals(limit))), &n);
    return where_reals(vanishes, (reals){0}, (rest + 1) * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}

// 1 + exp(-x). The sum hides a small exponential, and the largest power of two stands for infinity.
INLINE reals logistic_divisor(reals x) {
    flags n;
    reals rest = exp_remainder(at_most(at_least(-x, all_reals(-40)), all_reals((BIAS + 1) * 0.6931)), &n);
    return (rest + 1) * power_of_two(n) + 1;
}

// tanh(log(1 + exp(x))) is p / (p + 2), where p = exp(x) (exp(x) + 2).
INLINE reals tanh_softplus_reals(reals x) {
    reals e = exp_reals(at_most(x, all_reals(20))), p = e * (e + 2);
    return p / (p + 2);
}

// With e = exp(-|x|), log(1 + e) = 2 atanh(e / (e + 2)).
INLINE reals softplus_reals(reals x) {
    reals e = exp_reals(-abs_reals(x)), s = 1 / (e + 2), series = {0};
    UNROLL for (int k = LOG_TERMS * 3 / 2; k >= 0; k--) series = series * (e * s * (e * s)) + (real)(2.0 / (2 * k + 1));
    return at_least(x, (reals){0}) + series * s * e;
}

// exp(x) - 1 for x <= 0.
INLINE reals expm1_below_zero(reals x) {
    flags n;
    reals rest = exp_remainder(at_least(x, all_reals(-40)), &n), scale = power_of_two(n);
    return rest * scale + (scale - 1);
}

INLINE reals expm1_reals(reals x) {
    reals below = expm1_below_zero(-abs_reals(x));
    return where_reals(x > 0, -below * exp_reals(x), below);
}

INLINE reals tanh_reals(reals x) {
    reals below = expm1_below_zero(-2 * abs_reals(x));
    return with_sign(below / (below + 2), x);
}

// In float32, 1 - exp(-x p(x)) for a polynomial p that was fitted to a relative error of 4e-8.
INLINE reals erf_reals(reals x) {
#if DOUBLE
    EACH_LANE x[l] = erf(x[l]);
    return x;
#else
    reals a = at_most(abs_reals(x), all_reals(4));
    reals p = 0.000205712507f + a * (0.00125174912f + a * (-0.0003810015f + a * 4.07080407e-05f));
    p = 1.12837921f + a * (0.636616497f + a * (0.10281441f + a * (-0.0193217134f + a * p)));
    return with_sign(expm1_below_zero(-a * p), x);
#endif
}

// With x = m 2^n and m near one, log m = 2 atanh((m - 1) / (m + 1)).
INLINE reals log_reals(reals x) {
    flags is_subnormal = x < power_of_two((flags){0} + 1 - BIAS);
    flags bits = (flags)where_reals(is_subnormal, x * (real)(1L << MANTISSA), x);
    flags n = (bits - (flags)all_reals(0.7071067811865476)) >> MANTISSA;
    reals m = (reals)(bits - (n << MANTISSA)), s = (m - 1) / (m + 1), series = {0};
    UNROLL for (int k = LOG_TERMS; k >= 0; k--) series = series * (s * s) + (real)(2.0 / (2 * k + 1));
    reals result = CONVERT(n - (is_subnormal & MANTISSA), reals) * (real)0.6931471805599453 + series * s;
    reals special = where_reals(x == 0, all_reals(-INFINITY), where_reals(x < 0, all_reals(NAN), x));
    return where_reals((x > 0) & (x < (real)INFINITY), result, special);
}

// The second term makes up for the rounding of 1 + x.
INLINE reals log1p_reals(reals x) {
    reals sum = 1 + x;
    return log_reals(sum) + where_reals((sum > 0) & (sum < (real)INFINITY), (x - (sum - 1)) / sum, (reals){0});
}

static reals sin_reals(reals x) {
    EACH_LANE x[l] = sin(x[l]);
    return x;
}

static reals cos_reals(reals x) {
    EACH_LANE x[l] = cos(x[l]);
    return x;
}

static reals pow_reals(reals x, reals y) {
    EACH_LANE x[l] = pow(x[l], y[l]);
    return x;
}
