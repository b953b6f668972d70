// The scan of one block, written once on the compiler's vector extensions.
//
// IEEE floats order like their bits, so integer minima and maxima give the extrema with no
// conversion, and show whether the block holds anything non-finite. Only then, or when a square
// could leave its range, is the block read again, from cache.
#pragma once

#include "vectors.h"

namespace nancheck::cpu {
namespace {

template <class Target, class Format>
class ScanLoop {
  using Lane = typename Format::Lane;
  using SignedLane = std::make_signed_t<Lane>;
  using Real = std::conditional_t<sizeof(Lane) == 8, double, float>;
  using Lanes = Vector<Lane, Target::kBytes>;
  using SignedLanes = Vector<SignedLane, Target::kBytes>;
  using Reals = Vector<Real, Target::kBytes>;

  static constexpr int64_t kLanes = Target::kBytes / sizeof(Lane);
  static constexpr int64_t kElementBytes = sizeof(typename Format::Stored);
  static constexpr int64_t kStepBytes = kLanes * kElementBytes;
  // Long next to the fold that ends it, and an eighth of a block, so that a zero wastes little.
  static constexpr int64_t kStretchBytes = 4096;
  static constexpr bool kHalfLayout = Format::kMantissa == 10;

  // Between these powers of two, a block's largest square neither overflows when summed nor comes
  // so near underflow that the squares lost below it matter.
  static constexpr int kSafeExponent = sizeof(Real) == 8 ? 480 : 48;

  enum class Look { kFirst, kMasked, kScaled };

  struct Tally {
    SignedLanes top{};  // the largest positive element, or 0
    Lanes bottom{};     // the most negative element, if above kSign
    SignedLanes least = SignedLanes{} + static_cast<SignedLane>(Format::kMagnitude);
    Lanes nonzeros{}, nans{}, posinfs{}, neginfs{};
    Reals squares[4]{};  // four chains hide the latency of a multiply-add
    Real scale = 1;
  };

  static Lanes load_lanes(const char* address) {
    if constexpr (std::is_same_v<Format, Float8E5M2>) {
      return Target::widen_bytes(address) << 8;
    } else if constexpr (std::is_same_v<Format, Float8E4M3>) {
      const Lanes bytes = Target::widen_bytes(address);
      return (bytes + (bytes & 0x80)) << 7;  // the sum carries the sign one place further
    } else {
      return load<Lanes>(address);
    }
  }

  template <Look Kind>
  static void add_square(Reals values, Real scale, Reals& sum) {
    if constexpr (Kind == Look::kScaled) values *= scale;
    sum += values * values;
  }

  // Everything but the least magnitude and the count of zeros. Returns the magnitudes.
  template <Look Kind, int Chain>
  __attribute__((always_inline)) static Lanes add_values(const char* address, Tally& tally) {
    Lanes lanes = load_lanes(address);
    if constexpr (Kind != Look::kFirst) {
      const auto magnitude = reinterpret<SignedLanes>(lanes & Format::kMagnitude);
      constexpr auto kInf = static_cast<SignedLane>(Format::kInf);
      constexpr auto kMaxFinite = static_cast<SignedLane>(Format::kMaxFinite);
      // A true comparison is all ones, which is -1.
      tally.nans -= reinterpret<Lanes>(magnitude > kInf);
      tally.posinfs -= reinterpret<Lanes>(lanes == Format::kInf);
      tally.neginfs -= reinterpret<Lanes>(lanes == Lane{Format::kInf | Format::kSign});
      lanes &= ~reinterpret<Lanes>(magnitude > kMaxFinite);
    }
    tally.top = combine<Fold::kMax>(tally.top, reinterpret<SignedLanes>(lanes));
    tally.bottom = combine<Fold::kMax>(tally.bottom, lanes);

    if constexpr (sizeof(Lane) > 2) {
      add_square<Kind>(reinterpret<Reals>(lanes), tally.scale, tally.squares[Chain]);
    } else {
      Reals low, high;
      if constexpr (kHalfLayout) {
        // Converting straight from memory spares the vector units a shuffle.
        constexpr bool kAsStored = Kind == Look::kFirst && kElementBytes == 2;
        Target::widen_halves(kAsStored ? address : reinterpret_cast<char*>(&lanes), low, high);
      } else {
        const auto pairs = reinterpret<Vector<uint32_t, Target::kBytes>>(lanes);
        low = reinterpret<Reals>(pairs << 16);
        high = reinterpret<Reals>(pairs & 0xffff0000u);
      }
      add_square<Kind>(low, tally.scale, tally.squares[Chain % 2 * 2]);
      add_square<Kind>(high, tally.scale, tally.squares[Chain % 2 * 2 + 1]);
    }
    return lanes & Format::kMagnitude;
  }

  // `times` counts each lane that is not zero this often.
  __attribute__((always_inline)) static void add_magnitudes(Lanes magnitudes, Tally& tally,
                                                            Lane times = 1) {
    // Adding kMagnitude wraps every magnitude but zero to a negative number, in order.
    const Lanes key = magnitudes + Format::kMagnitude;
    tally.least = combine<Fold::kMin>(tally.least, reinterpret<SignedLanes>(key));
    tally.nonzeros += (key >> (8 * sizeof(Lane) - 1)) * times;
  }

  template <Look Kind, int Chain>
  __attribute__((always_inline)) static void add(const char* address, Tally& tally) {
    add_magnitudes(add_values<Kind, Chain>(address, tally), tally);
  }

  // SSE2 has only the signed minimum of 16-bit lanes.
  __attribute__((always_inline)) static Lanes lesser(Lanes a, Lanes b) {
    return reinterpret<Lanes>(
        combine<Fold::kMin>(reinterpret<SignedLanes>(a), reinterpret<SignedLanes>(b)));
  }

  // Most tensors hold no zeros, and not to count them saves 3 of 11 instructions for 16-bit types.
  // Returns whether the stretch was such.
  __attribute__((always_inline)) static bool add_stretch(const char* data, Tally& tally) {
    Lanes least = Lanes{} + Format::kMagnitude;
    for (const char* at = data; at < data + kStretchBytes; at += 4 * kStepBytes) {
      prefetch(at, kPrefetchBytes, 4 * kStepBytes);
      least = lesser(least, add_values<Look::kFirst, 0>(at, tally));
      least = lesser(least, add_values<Look::kFirst, 1>(at + kStepBytes, tally));
      least = lesser(least, add_values<Look::kFirst, 2>(at + 2 * kStepBytes, tally));
      least = lesser(least, add_values<Look::kFirst, 3>(at + 3 * kStepBytes, tally));
    }
    if (fold<Fold::kMin>(reinterpret<SignedLanes>(least)) > 0) {
      add_magnitudes(least, tally, kStretchBytes / kStepBytes);
      return true;
    }
    for (const char* at = data; at < data + kStretchBytes; at += kStepBytes) {
      add_magnitudes(load_lanes(at) & Format::kMagnitude, tally);
    }
    return false;
  }

  // The number that a finite magnitude stands for, exactly.
  static double decode(Lane magnitude) {
    if constexpr (std::is_same_v<Format, Float64>) {
      return reinterpret<double>(magnitude);
    } else {
      constexpr Lane kOne = Lane{1} << Format::kMantissa;
      const int exponent = static_cast<int>(magnitude >> Format::kMantissa);
      const double significand = (magnitude & (kOne - 1)) + (exponent ? kOne : 0);
      return significand *
             power_of_two((exponent ? exponent : 1) - Format::kBias - Format::kMantissa);
    }
  }

  struct Summary {
    Lane positive, negative, least;  // magnitudes; 0 where there is no such element
    int64_t nonzeros, nans, posinfs, neginfs;
    double squares;

    Lane largest() const { return positive > negative ? positive : negative; }
  };

  template <Look Kind>
  __attribute__((always_inline)) static Summary look(const char* data, int64_t count,
                                                     Real scale = 1) {
    Tally tally;
    tally.scale = scale;
    int64_t left = count * kElementBytes;
    for (bool hopeful = Kind == Look::kFirst; hopeful && left >= kStretchBytes;
         left -= kStretchBytes, data += kStretchBytes) {
      hopeful = add_stretch(data, tally);
    }
    for (; left >= 4 * kStepBytes; left -= 4 * kStepBytes, data += 4 * kStepBytes) {
      if constexpr (Kind == Look::kFirst) prefetch(data, kPrefetchBytes, 4 * kStepBytes);
      add<Kind, 0>(data, tally);
      add<Kind, 1>(data + kStepBytes, tally);
      add<Kind, 2>(data + 2 * kStepBytes, tally);
      add<Kind, 3>(data + 3 * kStepBytes, tally);
    }
    for (; left >= kStepBytes; left -= kStepBytes, data += kStepBytes) {
      add<Kind, 0>(data, tally);
    }
    if (left > 0) {
      char padded[kStepBytes] = {};  // zeros change nothing in a tally
      std::memcpy(padded, data, left);
      add<Kind, 1>(padded, tally);
    }

    Summary summary{};
    const Lane bottom = fold<Fold::kMax>(tally.bottom);
    summary.positive = fold<Fold::kMax>(tally.top);
    summary.negative = bottom > Format::kSign ? bottom - Format::kSign : 0;
    summary.least = static_cast<Lane>(fold<Fold::kMin>(tally.least)) - Format::kMagnitude;
    summary.nonzeros = fold<Fold::kSum>(tally.nonzeros);
    summary.squares = fold<Fold::kSum>((tally.squares[0] + tally.squares[1]) +
                                       (tally.squares[2] + tally.squares[3]));
    if constexpr (Kind != Look::kFirst) {
      summary.nans = fold<Fold::kSum>(tally.nans);
      summary.posinfs = fold<Fold::kSum>(tally.posinfs);
      summary.neginfs = fold<Fold::kSum>(tally.neginfs);
    }
    return summary;
  }

  static double norm(const char* data, int64_t count, const Summary& summary) {
    if constexpr (kHalfLayout) {
      return std::sqrt(summary.squares) * power_of_two(Float16::kBias - Format::kBias);
    } else {
      const int exponent = static_cast<int>(summary.largest() >> Format::kMantissa) - Format::kBias;
      if (summary.nonzeros == 0 || (exponent > -kSafeExponent && exponent < kSafeExponent)) {
        return std::sqrt(summary.squares);
      }
      // The scale and its inverse must both be normal numbers.
      const int shift = exponent - (exponent > 0 ? 2 : -2);
      const Real scale = static_cast<Real>(power_of_two(-shift));
      return std::sqrt(look<Look::kScaled>(data, count, scale).squares) * power_of_two(shift);
    }
  }

 public:
  static Record scan(const char* data, int64_t count) {
    Summary summary = look<Look::kFirst>(data, count);
    if (summary.largest() > Format::kMaxFinite) summary = look<Look::kMasked>(data, count);

    const int64_t nonfinite = summary.nans + summary.posinfs + summary.neginfs;
    const int64_t zeros = count - nonfinite - summary.nonzeros;
    Record record;
    if (summary.nonzeros > 0) record.absmin = decode(summary.least);
    const double nearest_zero = zeros > 0 ? 0 : record.absmin;
    record.min = summary.negative ? -decode(summary.negative) : nearest_zero;
    record.max = summary.positive ? decode(summary.positive) : 0 - nearest_zero;
    record.absmax = decode(summary.largest());
    record.nonfinite = static_cast<double>(nonfinite);
    record.nan = static_cast<double>(summary.nans);
    record.posinf = static_cast<double>(summary.posinfs);
    record.neginf = static_cast<double>(summary.neginfs);
    record.zeros = static_cast<double>(zeros);
    record.norm = norm(data, count, summary);
    record.numel = static_cast<double>(count);
    return record;
  }
};

}  // namespace
}  // namespace nancheck::cpu
