// A block computes a whole tile even at the end of the edges, where it repeats the last one. So only writes need a
// test.
#include <algorithm>

#include "cuda/jit/elements.h"
#include "cuda/jit/kernel.h"

namespace onnx_ops {
namespace {

constexpr int kWarp = 32;
constexpr int64_t kLongestRun = 4;  // of edges whose terms one thread combines

int pack_for(int64_t run) { return run % kPack ? 1 : kPack; }

class Generator {
 public:
  Generator(const Call& call, const std::vector<int>& results, const Stages& stages)
      : call_(call), results_(results), stages_(stages), elements_(call, stages, out_) {}

  std::string kernel() {
    out_.line("using T = $;", call_.type == kDouble ? "double" : "float");
    out_.line("extern __shared__ __align__(32) T shared[];");
    out_.block(
        filled_in("extern \"C\" __global__ void __launch_bounds__($, $) $(const __grid_constant__ Arguments given)",
                  kBlockThreads, kBlocksAtOnce, kKernelName),
        [&] {
          out_.line("const int64_t first = int64_t(blockIdx.x) * $;", stages_.tile);
          out_.line("const unsigned last = given.edges - first < $ ? given.edges - first - 1 : $;", stages_.tile,
                    stages_.tile - 1);
          for (const int step : stages_.steps) {
            out_.block("", [&] { stage(step); });
            if (stages_.elements && step != stages_.steps.back()) {
              out_.line("__syncthreads();");
            }
          }
        });
    return out_.source;
  }

 private:
  void stage(int step) {
    const Verb verb = call_.steps[step].verb;
    if (stages_.is_tiled_product(step)) {
      return multiply(step);
    }
    if (verb == Verb::kFold) {
      return fold(step);
    }
    if (verb == Verb::kReduce) {
      return reduce(step);
    }
    keep_or_store(step);
  }

  // `body` finds its number in the variable `item`.
  template <class Body>
  void for_each_item(int64_t items, int64_t unrolled, Body body) {
    out_.line("#pragma unroll $", unrolled);
    out_.block(filled_in("for (unsigned turn = 0; turn < $; ++turn)", divided_up(items, kBlockThreads)), [&] {
      out_.line("const unsigned item = turn * $ + threadIdx.x;", kBlockThreads);
      if (items % kBlockThreads) {
        out_.line("if (item >= $) break;", items);
      }
      body();
    });
  }

  void take_edge(const std::string& wanted) { out_.line("const unsigned edge = min($, last);", wanted); }

  void write(const std::string& place, const Lanes& lanes) {
    out_.line("write<$, T>($, {$});", lanes.size(), place, listed(lanes));
  }

  int pack_of_result(int step) const {
    return is_aligned(call_.values[step], call_.type) ? pack_for(call_.values[step].extent.width()) : 1;
  }

  void keep_or_store(int step) {
    const int64_t width = call_.values[step].extent.width();
    const int count = pack_of_result(step);
    for_each_item(stages_.tile * width / count, 4, [&] {
      take_edge(filled_in("item / $u", width / count));
      const std::string at = out_.let("item % $u * $u", width / count, count);
      if (stages_.is_kept[step]) {
        return write(filled_in("shared + $ + item * $", stages_.places[step], count),
                     elements_.computed(step, at, count));
      }
      const Lanes lanes = elements_.of(call_.steps[step].operands[0], at, count);
      out_.block(filled_in("if (item / $u <= last)", width / count), [&] {
        write(filled_in("static_cast<T*>(given.slots[$].data) + first * $ + item * $", step, width, count), lanes);
      });
    });
  }

  // A team of neighbouring threads shares the terms of each total. Along the last axis, each member takes packs of
  // terms.
  void fold(int number) {
    const Step& step = call_.steps[number];
    const Extent& whole = call_.operand(number, 0).extent;
    const int64_t terms = whole.sizes[step.numbers[0]];
    const int64_t inner = whole.product(step.numbers[0] + 1, whole.rank);
    const int count = pack_for(inner);
    const int stride = inner == 1 ? pack_for(terms) : 1;
    const int64_t packs = call_.values[number].extent.width() / count;
    const int64_t totals = stages_.tile * packs;
    int64_t team = 1;
    while (team < kWarp && 2 * team * stride <= terms &&
           (2 * team * totals <= kBlockThreads || (inner == 1 && 3 * team * stride < terms))) {
      team *= 2;
    }
    const char* const op = name_of(step.manner.op);
    for_each_item(divided_up(totals * team, kWarp) * kWarp, 1, [&] {
      take_edge(filled_in("item / $u", team * packs));
      const std::string at = out_.let("item / $u % $u * $u", team, packs, count);
      const Lanes lanes = out_.variables(count, filled_in("identity<$, T>()", op));
      out_.line("#pragma unroll 4");
      out_.block(filled_in("for (unsigned round = 0; round < $; ++round)", divided_up(terms, team * stride)), [&] {
        const std::string term = out_.let("(round * $u + item % $u) * $u", team, team, stride);
        if (terms % (team * stride)) {
          out_.line("if ($ >= $) break;", term, terms);
        }
        const Lanes found = elements_.of(step.operands[0], elements_.term_of(number, at, term), count * stride);
        for (int lane = 0; lane < count * stride; ++lane) {
          out_.line("$ = combined<$>($, $);", lanes[lane % count], op, lanes[lane % count], found[lane]);
        }
      });
      for (const std::string& lane : lanes) {
        out_.line("$ = over_the_team<$, $>($);", lane, op, team, lane);
      }
      out_.block(filled_in("if (item % $u == 0 && item < $)", team, totals * team),
                 [&] { write(filled_in("shared + $ + item / $u * $", stages_.places[number], team, count), lanes); });
    });
  }

  // Both operands are computed a chunk at a time, so neither is ever whole.
  void multiply(int number) {
    const Step& step = call_.steps[number];
    const Tiling tiling = stages_.tiling(number);
    const int64_t rows_place = stages_.chunk_places[number];
    const int64_t matrix_place = rows_place + tiling.padded_rows() * tiling.apart;
    const int64_t rows_each = tiling.rows / stages_.tile;
    out_.line("Product<T, $, $, $, $> product;", kBlockThreads, tiling.height, tiling.packs, tiling.across);
    out_.line("#pragma unroll 1");
    out_.block(filled_in("for (unsigned chunk = 0; chunk < $; chunk += $)", tiling.depth, tiling.chunk), [&] {
      const bool has_short_chunk = tiling.depth % tiling.chunk;
      bring(tiling.rows, tiling.chunk, pack_for(tiling.depth), rows_place, tiling.apart,
            has_short_chunk ? filled_in("chunk + column < $", tiling.depth) : "true", [&](int count) {
              take_edge(filled_in("row / $u", rows_each));
              return elements_.of(step.operands[0], out_.let("row % $u * $u + chunk + column", rows_each, tiling.depth),
                                  count);
            });
      const std::string is_in_matrix =
          filled_in("($ || chunk + row < $) && column < $", !has_short_chunk, tiling.depth, tiling.columns);
      bring(tiling.chunk, tiling.padded_columns(), pack_for(tiling.columns), matrix_place, tiling.padded_columns(),
            is_in_matrix, [&](int count) {
              take_edge("0u");
              return elements_.of(step.operands[1], out_.let("(chunk + row) * $u + column", tiling.columns), count);
            });
      out_.line("__syncthreads();");
      out_.line("product.add<$, $>(shared + $, shared + $);", tiling.chunk, tiling.apart, rows_place, matrix_place);
      out_.line("__syncthreads();");
    });
    out_.line("product.write_to<$, $>(shared + $);", tiling.rows, tiling.columns, stages_.places[number]);
  }

  // Fills a matrix in shared memory with what `compute` gives for the variables `row` and `column`, or else with zeros.
  template <class Compute>
  void bring(int64_t rows, int64_t columns, int count, int64_t place, int64_t apart, const std::string& condition,
             Compute compute) {
    for_each_item(rows * columns / count, 8, [&] {
      out_.line("const unsigned row = item / $u;", columns / count);
      out_.line("const unsigned column = item % $u * $u;", columns / count, count);
      const Lanes lanes = out_.variables(count, "0");
      out_.block(filled_in("if ($)", condition), [&] { out_.assign(lanes, compute(count)); });
      write(filled_in("shared + $ + row * $ + column", place, apart), lanes);
    });
  }

  // A thread takes a pack of columns of a few neighbouring edges.
  void reduce(int number) {
    const Step& step = call_.steps[number];
    const int64_t width = call_.values[number].extent.width();
    const int count = pack_of_result(number);
    const int64_t packs = width / count;
    const int64_t run =
        std::clamp<int64_t>(stages_.tile * packs / kBlockThreads, 1, std::min<int64_t>(stages_.tile, kLongestRun));
    const size_t place = std::find(results_.begin(), results_.end(), number) - results_.begin();
    for_each_item(divided_up(stages_.tile, run) * packs, 1, [&] {
      const std::string at = out_.let("item % $u * $u", packs, count);
      out_.line("Pack<T, $> terms[$];", count, run);
      out_.line("int64_t rows[$];", run);
      out_.line("#pragma unroll");
      out_.block(filled_in("for (unsigned member = 0; member < $; ++member)", run), [&] {
        const std::string wanted = out_.let("item / $u * $u + member", packs, run);
        take_edge(wanted);
        out_.line("terms[member] = {$};", listed(elements_.of(step.operands[2], at, count)));
        out_.line("rows[member] = $ <= last ? $ : -1;", wanted, elements_.row_at(step.operands[1], number));
      });
      const std::string counts = step.manner.needs_counts() ? filled_in("given.counts[$]", place) : "nullptr";
      out_.line("reduce<$>(terms, rows, given.slots[$], $, $, $, $);", name_of(step.manner.op), number, width, at,
                counts, step.manner.is_mean);
    });
  }

  const Call& call_;
  const std::vector<int>& results_;
  const Stages& stages_;
  Writer out_;
  Elements elements_;
};

}  // namespace

Source generate(const Call& call, const std::vector<int>& results, int64_t most_bytes) {
  const Stages stages(call, results, most_bytes);
  const std::string kernel = stages.tile ? Generator(call, results, stages).kernel() : "";
  if (kernel.empty() || kernel.size() > kLongestSource) {
    return {};
  }
  std::string text;
  for (const char* part : kPrelude) {
    text += filled_in("$\n", part);
  }
  return {text + kernel, stages.tile, stages.elements * (call.type == kDouble ? 8 : 4)};
}

// The height and width of maps are arguments, so that a new size of image needs no new kernel.
Signature signature_of(const Call& call, const std::vector<int>& results) {
  Signature found = {{call.type}, {}};
  found.program.insert(found.program.end(), results.begin(), results.end());
  for (size_t number = 0; number < call.steps.size(); ++number) {
    const Step& step = call.steps[number];
    const Value& value = call.values[number];
    found.program.insert(found.program.end(), {-1, int(step.verb), int(step.function), int(step.manner.op),
                                               int(step.manner.start), step.manner.is_mean});
    found.program.insert(found.program.end(), step.operands, step.operands + step.operand_count);
    found.program.insert(found.program.end(), step.numbers, step.numbers + step.number_count);
    found.sizes.insert(found.sizes.end(),
                       {value.type, value.extent.count() == 1, !step.is_index() && is_aligned(value, call.type)});
    if (step.is_source()) {
      continue;
    }
    const auto add_row = [&](const Extent& extent) {
      found.sizes.insert(found.sizes.end(), extent.sizes + 1, extent.sizes + std::max(extent.rank, 1));
    };
    add_row(value.extent);
    for (const int place : computed_places(step)) {
      add_row(call.operand(number, place).extent);
    }
  }
  return found;
}

Arguments arguments_of(const Call& call, const Pass& pass) {
  Arguments arguments = {call.edges(pass.results[0])};
  std::copy(pass.counts.begin(), pass.counts.end(), arguments.counts);
  for (size_t step = 0; step < call.steps.size(); ++step) {
    const Value& value = call.values[step];
    Slot& slot = arguments.slots[step];
    if (call.steps[step].verb == Verb::kSample) {
      slot = {nullptr, unsigned(call.sampling(step).height), unsigned(call.sampling(step).width)};
    } else {
      slot = {value.data ? const_cast<void*>(value.data) : value.result.result, unsigned(value.extent.count())};
    }
  }
  return arguments;
}

}  // namespace onnx_ops
