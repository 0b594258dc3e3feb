#include "plans/program/program.h"

#include <cstring>

#include "plans/program/cache_steps.h"
#include "plans/program/row_steps.h"
#include "plans/scheduler.h"
#include "plans/team.h"

namespace cpuops::program {
namespace {

// All the steps of a pass take so many rows at a time, which stay in the cache.
constexpr int64_t kPassRows = 8;

constexpr int64_t kBatchRows = 96;
// Each batch reads all of a band's weights. With more of them, batches measured no faster.
constexpr int64_t kMostBandWeights = 4 << 20;
constexpr double kWeightTime = 0.01;  // rough nanoseconds, for one row

void drop_padding(Run& run) {
  int64_t given = 0;
  for (const Part& part : run.call.parts) {
    for (int64_t index = 0; index < part.batch; ++index) {
      Sequence sequence = {&part, index, {run.rows(), 0}};
      for (int64_t token = 0; token < part.tokens; ++token, ++given) {
        if (sequence.has_row(token)) run.given_rows.push_back(given);
      }
      sequence.rows.end = run.given_rows.size();
      run.sequences.push_back(sequence);
    }
  }
}

// Moves each row of the result to its token's place, and fills the gaps with zeros.
void restore_padding(const Run& run) {
  const Matrix out = run.call.out;
  const int64_t row_bytes = out.row_stride * size_of(out.dtype);
  int64_t from = run.rows(), to = 0;
  for (const Part& part : run.call.parts) to += part.batch * part.kept;
  for (auto sequence = run.sequences.rbegin(); from < to; ++sequence) {
    const Part& part = *sequence->part;
    for (int64_t token = part.tokens - 1; token >= part.tokens - part.kept; --token) {
      void* const place = out.from(--to).data;
      sequence->has_row(token) ? std::memmove(place, out.from(--from).data, row_bytes)
                               : std::memset(place, 0, row_bytes);
    }
  }
}

}  // namespace

// The buffers of one run. One that is dead serves the next of its width.
class Program::Memory {
 public:
  explicit Memory(Run& run) : run_(run) {}

  // Threads may be at different steps, but each on rows of its own, which one stride keeps apart.
  void place(const Birth& birth) {
    Matrix& buffer = run_.buffers[birth.buffer];
    if (birth.over >= 0 || birth.stride == 0) {
      buffer = birth.over >= 0 ? run_.buffers[birth.over] : run_.call.out;
      return;
    }
    auto block = std::ranges::find_if(blocks_, [&](const Block& block) {
      return block.stride == birth.stride && block.last_step < birth.step;
    });
    if (block == blocks_.end())
      block = blocks_.insert(block,
                             {Buffer(run_.rows() * birth.stride + kLineFloats), birth.stride, 0});
    block->last_step = birth.last_step;
    buffer = float_matrix(block->memory.data(), birth.stride);
  }

  // Leaves only the kept rows, in the buffers that `step` or a later one reads.
  void keep_last_rows(int64_t step) {
    std::erase_if(blocks_, [&](const Block& block) { return block.last_step < step; });
    int64_t rows = 0;
    for (Sequence& sequence : run_.sequences) {
      const int64_t count = std::min(sequence.part->kept, sequence.rows.size()),
                    first = sequence.rows.end - count;
      for (size_t i = 0; first != rows && i < blocks_.size(); ++i) {
        const auto& [memory, stride, last_step] = blocks_[i];
        std::copy_n(memory.data() + first * stride, count * stride, memory.data() + rows * stride);
      }
      if (first != rows)
        std::copy_n(run_.given_rows.begin() + first, count, run_.given_rows.begin() + rows);
      sequence.rows = {rows, rows + count};
      rows += count;
    }
  }

 private:
  struct Block {
    Buffer memory;
    int64_t stride, last_step;
  };

  Run& run_;
  std::vector<Block> blocks_;
};

int64_t Program::width(int64_t buffer) const {
  return buffer >= 0 && buffer < std::ssize(lives_) ? lives_[buffer].width : 0;
}

Columns Program::read(Columns columns) {
  Life& life = lives_[columns.buffer];
  const int64_t step = steps_.size();
  life.last_reads = life.last_reader == step ? life.last_reads + 1 : 1;
  life.last_reader = step;
  return columns;
}

Columns Program::write(int64_t buffer, int64_t width, std::optional<Columns> over) {
  const int64_t step = steps_.size();
  const bool fits = over && over->width == width && this->width(over->buffer) == width;
  lives_.resize(std::max(buffer + 1, std::ssize(lives_)));
  lives_[buffer] = {width, step, step, 0};
  births_.push_back({buffer, step, fits ? over->buffer : -1, round_up(width, kLineFloats)});
  return {buffer, 0, width};
}

void Program::finish(Columns result) {
  // The logits are large, so their product stores them where the caller wants them.
  const Life life = lives_[result.buffer];
  const bool is_direct = steps_[life.writer].writes_any_matrix && life.writer >= cut_ &&
                         life.width == result.width && life.last_reads == 0;
  if (!is_direct) add(Output{read(result)});
  plan_memory(is_direct ? result.buffer : -1);
  plan_bands();
}

void Program::plan_bands() {
  for (int64_t step = 0; step < std::ssize(steps_); ++step) {
    const double row_time = steps_[step].row_time;
    const int64_t weights = steps_[step].band_weights.value_or(0);
    const bool takes_batches = row_time || weights;
    if (step == 0 || step == cut_ || takes_batches != bands_.back().takes_batches)
      bands_.push_back({takes_batches});
    bands_.back().weights += weights;
    std::vector<Stage>& stages = bands_.back().stages;
    if (stages.empty() || !row_time || !stages.back().row_time) stages.push_back({{step, step}, 0});
    ++stages.back().steps.end;
    stages.back().row_time += row_time;
  }
}

void Program::plan_memory(int64_t direct) {
  std::vector<int64_t> heirs_last_step(lives_.size());
  for (auto birth = births_.rbegin(); birth != births_.rend(); ++birth) {
    birth->last_step = std::max(lives_[birth->buffer].last_reader, heirs_last_step[birth->buffer]);
    if (birth->buffer == direct) birth->stride = 0;
    if (birth->over < 0) continue;
    const Life& earlier = lives_[birth->over];
    if (earlier.last_reader == birth->step && earlier.last_reads == 1) {
      heirs_last_step[birth->over] = birth->last_step;
    } else {
      birth->over = -1;
    }
  }
}

void Program::run_steps(const Stage& stage, const Run& run, Range rows) const {
  if (!stage.row_time) return steps_[stage.steps.begin].run(run, rows);
  for (int64_t first = rows.begin; first < rows.end; first += kPassRows) {
    for (int64_t step = stage.steps.begin; step < stage.steps.end; ++step)
      steps_[step].run(run, {first, std::min(first + kPassRows, rows.end)});
  }
}

void Program::run_stage(const Stage& stage, const Run& run) const {
  if (!stage.row_time) {
    std::optional<Stopwatch> watch;
    if (steps_[stage.steps.begin].band_weights) watch.emplace(run.call.times.products);
    return run_steps(stage, run, {0, run.rows()});
  }
  parallel(run.rows(), stage.row_time, [&](Work& work) {
    for (Range rows; work.next(rows);) run_steps(stage, run, rows);
  });
}

void Program::run_in_batches(const Band& band, const Run& run) const {
  const Stopwatch watch(run.call.times.products);
  const int64_t rows = run.rows(),
                batches = round_up(ceil_div(rows, kBatchRows), available_threads());
  parallel(batches, kBatchRows * band.weights * kWeightTime, [&](Work& work) {
    work.for_each([&](int64_t i) {
      for (const Stage& stage : band.stages)
        run_steps(stage, run, {i * rows / batches, (i + 1) * rows / batches});
    });
  });
}

bool Program::Band::suits(int64_t rows) const {
  return takes_batches && weights > 0 && weights <= kMostBandWeights &&
         rows > kBatchRows * available_threads();
}

int64_t Program::run(const Call& call) const {
  Run run = {.call = call, .buffers = std::vector<Matrix>(lives_.size())};
  drop_padding(run);
  return Team::run([&] {
    clear_padding(run);
    Memory memory(run);
    auto birth = births_.begin();
    for (const Band& band : bands_) {
      if (band.stages.front().steps.begin == cut_) memory.keep_last_rows(cut_);
      for (; birth != births_.end() && birth->step < band.stages.back().steps.end; ++birth)
        memory.place(*birth);
      if (band.suits(run.rows())) {
        run_in_batches(band, run);
      } else {
        for (const Stage& stage : band.stages) run_stage(stage, run);
      }
    }
    restore_padding(run);
  });
}

}  // namespace cpuops::program
