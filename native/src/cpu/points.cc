// Nearest, Radius and Farthest on the CPU. The points are ordered as in a k-d tree.
#include <algorithm>
#include <numeric>

#include "cpu/vectors.h"
#include "points/queries.h"

namespace onnx_ops {
namespace {

constexpr int64_t kQueriesInATask = 256, kSubtreesInParallel = 16;

void check_bounds(const Stretches& stretches, Context& context) {
  const int64_t *const first = stretches.bounds, *const last = first + stretches.clouds;
  REQUIRE(*first >= 0 && *last <= stretches.count && std::is_sorted(first, last + 1),
          "a bound is out of data bounds: they must ascend, and stay within the points");
}

// The cloud that lies on both sides of `middle` is cut there, across its widest axis.
template <class T>
void split(const Tree<T>& tree, int64_t first, int64_t middle, int64_t end) {
  const int64_t cloud = tree.points.cloud_of(middle);
  if (cloud < 0 || cloud == tree.points.clouds || !tree.points.axes) {
    return;
  }
  int32_t* const front = tree.order + std::max(first, tree.points.start(cloud));
  int32_t* const back = tree.order + std::min(end, tree.points.start(cloud + 1));
  Box<T> box = Box<T>::empty();
  for (const int32_t* number = front; number < back; ++number) {
    for (int axis = 0; axis < tree.boxed_axes(); ++axis) {
      box.take_in(axis, tree.point(*number)[axis], tree.point(*number)[axis]);
    }
  }
  int widest = 0;
  for (int axis = 1; axis < tree.boxed_axes(); ++axis) {
    widest = box.high[axis] - box.low[axis] > box.high[widest] - box.low[widest] ? axis : widest;
  }
  std::nth_element(front, tree.order + middle, back, [&](int32_t one, int32_t other) {
    return ranked(tree.point(one)[widest], false) < ranked(tree.point(other)[widest], false);
  });
}

// Splits a node of `span` positions, and those below it as far as they have more than `smallest`.
template <class T>
void split_down_to(const Tree<T>& tree, int64_t first, int64_t span, int64_t smallest) {
  if (span > smallest && first < tree.points.count) {
    split(tree, first, first + span / 2, first + span);
    split_down_to(tree, first, span / 2, smallest);
    split_down_to(tree, first + span / 2, span / 2, smallest);
  }
}

template <class T>
void build(const Tree<T>& tree, Context& context) {
  std::iota(tree.order, tree.order + tree.points.count, 0);
  const int64_t subtrees = tree.leaves < kQueriesInATask ? 1 : kSubtreesInParallel;
  const int64_t leaves = tree.first_leaf / subtrees, span = leaves * kLeafPoints;
  split_down_to(tree, 0, tree.first_leaf * kLeafPoints, span);
  in_parallel(context, subtrees, [&](int64_t subtree) {
    split_down_to(tree, subtree * span, span, kLeafPoints);
    for (int64_t leaf = subtree * leaves; leaf < (subtree + 1) * leaves; ++leaf) {
      tree.fill_leaf(leaf);
    }
  });
  for (int64_t node = tree.first_leaf - 1; node && !context.has_failed(); --node) {
    tree.fill_branch(node);
  }
}

template <class T>
void nearest(const Queries<T>& queries, Context& context) {
  const int64_t count = queries.search.queries.count, most = queries.search.most;
  int64_t* const result = static_cast<int64_t*>(Output(context, {count, most}).data);
  in_parallel(context, most ? divided_up(count, kQueriesInATask) : 0, [&](int64_t task) {
    std::vector<typename Queries<T>::Candidate> best(std::min(most, queries.tree.points.count));
    with_widest_vectors([&]() INLINED {
      for (int64_t turn = task * kQueriesInATask; turn < std::min(count, (task + 1) * kQueriesInATask); ++turn) {
        queries.find_nearest(queries.in_turn(turn), best.data(), 1, result);
      }
    });
  });
}

template <class T>
void within_radius(const Queries<T>& queries, Context& context) {
  const int64_t count = queries.search.queries.count, tasks = divided_up(count, kQueriesInATask);
  const auto end_of = [&](int64_t task) { return std::min(count, (task + 1) * kQueriesInATask); };
  std::vector<std::vector<int32_t>> found(tasks);
  std::vector<int64_t> bounds(count + 1);
  in_parallel(context, tasks, [&](int64_t task) {
    std::vector<int32_t> own;
    with_widest_vectors([&]() INLINED {
      for (int64_t turn = task * kQueriesInATask; turn < end_of(task); ++turn) {
        const int64_t query = queries.in_turn(turn), before = own.size();
        queries.each_within_radius(query, [&](int32_t point) { own.push_back(point); });
        const auto is_earlier = [](int32_t one, int32_t other) { return one < other; };
        bounds[query + 1] = std::min<int64_t>(own.size() - before, queries.search.most);
        std::nth_element(own.begin() + before, own.begin() + before + bounds[query + 1], own.end(), is_earlier);
        own.resize(before + bounds[query + 1]);
        std::sort(own.begin() + before, own.end(), is_earlier);
      }
    });
    found[task] = std::move(own);
  });
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
  int64_t* const result = static_cast<int64_t*>(Output(context, {2, bounds[count]}).data);
  in_parallel(context, tasks, [&](int64_t task) {
    const int32_t* point = found[task].data();
    for (int64_t turn = task * kQueriesInATask; turn < end_of(task); ++turn) {
      const int64_t query = queries.in_turn(turn);
      for (int64_t pair = bounds[query]; pair < bounds[query + 1]; ++pair) {
        result[pair] = query;
        result[bounds[count] + pair] = *point++;
      }
    }
  });
}

// Each branch keeps its remotest point too, so that a sample takes logarithmic time once they are dense.
template <class T>
class TreeSampler {
 public:
  explicit TreeSampler(const Sampler<T>& leaves) : leaves_(leaves), root_(node_of(leaves.first_leaf)) {
    for (; root_ != node_of(leaves.end_leaf - 1) >> height_; ++height_) {
      root_ /= 2;
    }
  }

  int32_t after(int32_t sample, bool is_first) { return take_in(root_, height_, sample, is_first).point; }

 private:
  int64_t node_of(int64_t leaf) const { return leaves_.tree.first_leaf + leaf; }

  Remote<T> take_in(int64_t node, int height, int32_t sample, bool is_first) {
    if (!height) {
      return leaves_.take_in(node - leaves_.tree.first_leaf, sample, is_first);
    }
    const int64_t middle = ((2 * node + 1) << (height - 1)) - leaves_.tree.first_leaf;
    if (middle <= leaves_.first_leaf || middle >= leaves_.end_leaf) {
      return take_in(2 * node + (middle <= leaves_.first_leaf), height - 1, sample, is_first);
    }
    Remote<T>& best = branches_[middle - leaves_.first_leaf];
    if (is_first || !(leaves_.tree.least_distance(node, leaves_.tree.point(sample)) >= best.distance)) {
      const Remote<T> one = take_in(2 * node, height - 1, sample, is_first);
      const Remote<T> other = take_in(2 * node + 1, height - 1, sample, is_first);
      best = other.beats(one) ? other : one;
    }
    return best;
  }

  const Sampler<T>& leaves_;
  int64_t root_;
  int height_ = 0;
  std::vector<Remote<T>> branches_ = std::vector<Remote<T>>(leaves_.end_leaf - leaves_.first_leaf);  // by their middle
};

template <class T>
void farthest(const PointSearch& search, const Tree<T>& tree, Context& context) {
  const Stretches& samples = search.queries;
  REQUIRE(!samples.bounds[0] && samples.bounds[samples.clouds] == samples.count, "the samples' bounds must span them");
  int64_t* const result = static_cast<int64_t*>(Output(context, {samples.count}).data);
  const Scratch<T> distances(context, search.device, tree.points.count);
  const Scratch<Remote<T>> remotest(context, search.device, tree.leaves + samples.clouds);
  in_parallel(context, samples.clouds, [&](int64_t cloud) {
    const int64_t first = samples.bounds[cloud], end = samples.bounds[cloud + 1];
    const Sampler<T> leaves(tree, cloud, distances.data(), remotest.data());
    if (first == end) {
      return;
    }
    REQUIRE(leaves.first < leaves.end, "an empty cloud has no samples");
    TreeSampler<T> sampler(leaves);
    result[first] = leaves.first;
    for (int64_t place = first + 1; place < end; ++place) {
      result[place] = sampler.after(result[place - 1], place == first + 1);
    }
  });
}

template <class T>
void run_as(const PointSearch& search, Context& context) {
  const OwnedTree<T> tree(search, context);
  if (!context.has_failed()) {
    build(tree, context);
  }
  if (context.has_failed()) {
    return;
  }
  if (search.query == Query::kFarthest) {
    return farthest(search, tree, context);
  }
  const Queries<T> queries(search, tree);
  search.query == Query::kNearest ? nearest(queries, context) : within_radius(queries, context);
}

}  // namespace

void search_points_on_cpu(const PointSearch& search, Context& context) {
  check_bounds(search.points, context);
  check_bounds(search.queries, context);
  if (!context.has_failed()) {
    search.type == kDouble ? run_as<double>(search, context) : run_as<float>(search, context);
  }
}

}  // namespace onnx_ops
