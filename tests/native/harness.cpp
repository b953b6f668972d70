// Runs the CPU kernels with no Python, so that sanitizers and qemu can.
//
// A case on stdin is int64 values (dtype, byte count, offset, ndim, sizes, strides) and then the
// bytes. Each case gets an allocation of exactly its size. On stdout, for each instruction set: its
// name on a line, then every case's record from a call of its own, then all from a single call,
// then the record of each scalable case, multiplied by the factor on the command line.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "cpu/isa.h"
#include "cpu/scale.h"
#include "cpu/scan.h"
#include "cpu/threads.h"

namespace {

bool read(void* to, size_t bytes) { return std::fread(to, 1, bytes, stdin) == bytes; }

int32_t on_three_threads(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                         void* context) {
  std::vector<std::thread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back(body, begin + (end - begin) * i / 3, begin + (end - begin) * (i + 1) / 3,
                         context);
  }
  for (std::thread& thread : threads) thread.join();
  return 0;
}

}  // namespace

int main(int, char** argv) {
  using namespace nancheck;
  std::vector<std::unique_ptr<char[]>> memory;
  std::vector<Layout> layouts;
  for (int64_t header[4]; read(header, sizeof header);) {
    const auto [dtype, bytes, offset, ndim] = header;
    std::vector<int64_t> dims(2 * ndim + 1);
    memory.emplace_back(new char[bytes]);
    if (!read(dims.data(), 16 * ndim) || !read(memory.back().get(), bytes)) return EXIT_FAILURE;
    layouts.push_back(make_layout(memory.back().get() + offset, static_cast<Dtype>(dtype), 1,
                                  static_cast<int>(ndim), dims.data(), dims.data() + ndim)
                          .value());
  }

  cpu::set_parallel_for(on_three_threads);
  const size_t count = layouts.size();
  for (const cpu::Isa& isa : cpu::all_isas()) {
    if (!isa.missing.empty()) continue;
    cpu::select_isa(isa.name);
    std::vector<Record> records(2 * count);
    for (size_t i = 0; i < count; ++i) cpu::scan(&layouts[i], 1, &records[i]);
    cpu::scan(layouts.data(), static_cast<int64_t>(count), &records[count]);
    for (Layout layout : layouts) {
      if (!layout.scalable()) continue;
      std::vector<char> copy(layout.data, layout.data + layout.bytes());
      layout.data = copy.data();
      cpu::scale(&layout, 1, std::atof(argv[1]), &records.emplace_back());
    }
    std::printf("%s\n", isa.name.c_str());
    std::fwrite(records.data(), sizeof(Record), records.size(), stdout);
  }
}
