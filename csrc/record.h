// The numerical contract. Every back end, the plain-torch one included, obeys it.
//
// - min, max, absmax, absmin and norm (L2) are over the finite elements; absmin leaves out zeros.
// - With nothing to measure they are the identities below, so that any two records merge.
// - Extrema are exact, subnormals included. The sign of a zero min or max is unspecified.
// - Counts are exact up to 2^53 elements, which only a broadcast or sparse tensor can pass.
// - norm is within 1e-4 wherever it fits a double, and the same for any number of threads.
// - A complex element counts as two real ones.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

namespace nancheck {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Python sees a record as a row of float64, in this order.
struct Record {
  double min = kInfinity;
  double max = -kInfinity;
  double absmax = 0;
  double nonfinite = 0;
  double nan = 0;
  double posinf = 0;
  double neginf = 0;
  double zeros = 0;
  double absmin = kInfinity;
  double norm = 0;
  double numel = 0;
};

inline constexpr int kRecordFields = sizeof(Record) / sizeof(double);

inline double merge_norms(double a, double b) {
  // hypot is several times slower, and only needed where a square could leave the range.
  const double larger = std::max(a, b);
  return larger > 1e-140 && larger < 1e140 ? std::sqrt(a * a + b * b) : std::hypot(a, b);
}

inline void merge(Record& total, const Record& part) {
  total.min = std::min(total.min, part.min);
  total.max = std::max(total.max, part.max);
  total.absmax = std::max(total.absmax, part.absmax);
  total.nonfinite += part.nonfinite;
  total.nan += part.nan;
  total.posinf += part.posinf;
  total.neginf += part.neginf;
  total.zeros += part.zeros;
  total.absmin = std::min(total.absmin, part.absmin);
  total.norm = total.numel == 0 ? part.norm : merge_norms(total.norm, part.norm);
  total.numel += part.numel;
}

// Turns the record of some elements into that of `copies` of each.
inline void repeat(Record& record, double copies) {
  record.nonfinite *= copies;
  record.nan *= copies;
  record.posinf *= copies;
  record.neginf *= copies;
  record.zeros *= copies;
  record.norm *= std::sqrt(copies);
  record.numel *= copies;
}

}  // namespace nancheck
