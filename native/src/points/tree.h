// A bounding volume hierarchy of points, and the searches in it, for both devices.
//
// Each device puts the points of every cloud in an order that keeps near ones together. Neighbours in that order make a
// leaf, and the leaves are the bottom row of a complete binary tree, whose root is node 1. Any order gives the same
// answers. A box spans only the first three axes, which bounds a distance from below all the same.
#pragma once

#include <cmath>

#include "ops/order.h"
#include "points/search.h"

namespace onnx_ops {

constexpr int kLeafPoints = 16, kBoxedAxes = 3, kDeepestTree = 32;

// It orders squared distances, with NaN last.
template <class T>
ON_BOTH Unsigned<T> rank_of(T distance) {
  return distance != distance ? ~Unsigned<T>(1) : bits_as<Unsigned<T>>(distance);
}

template <class T>
struct Box {
  T low[kBoxedAxes], high[kBoxedAxes];

  ON_BOTH static Box empty() {
    return {{T(INFINITY), T(INFINITY), T(INFINITY)}, {-T(INFINITY), -T(INFINITY), -T(INFINITY)}};
  }

  // It leaves NaN out.
  ON_BOTH void take_in(int axis, T least, T greatest) {
    low[axis] = least < low[axis] ? least : low[axis];
    high[axis] = greatest > high[axis] ? greatest : high[axis];
  }
};

template <class T>
struct Tree {
  explicit Tree(const Points& points) : points(points), leaves(divided_up(points.count, kLeafPoints)) {
    while (first_leaf < leaves) {
      first_leaf *= 2;
    }
  }

  ON_BOTH int boxed_axes() const { return points.axes < kBoxedAxes ? points.axes : kBoxedAxes; }
  ON_BOTH const T* point(int64_t number) const {
    return static_cast<const T*>(points.coordinates) + number * points.axes;
  }

  // For each of the `first_leaf` nodes of the bottom row, once there is an order.
  ON_BOTH void fill_leaf(int64_t leaf) const {
    Box<T> box = Box<T>::empty();
    for (int64_t lane = 0; leaf < leaves && lane < kLeafPoints; ++lane) {
      const int64_t position = leaf * kLeafPoints + lane;
      const T* const own = point(order[position < points.count ? position : points.count - 1]);
      for (int64_t axis = 0; axis < points.axes; ++axis) {
        lanes[(leaf * points.axes + axis) * kLeafPoints + lane] = own[axis];
      }
      for (int axis = 0; axis < boxed_axes(); ++axis) {
        box.take_in(axis, own[axis], own[axis]);
      }
    }
    boxes[first_leaf + leaf] = box;
  }

  // Once its children are filled.
  ON_BOTH void fill_branch(int64_t node) const {
    Box<T> box = boxes[2 * node];
    for (int axis = 0; axis < kBoxedAxes; ++axis) {
      box.take_in(axis, boxes[2 * node + 1].low[axis], boxes[2 * node + 1].high[axis]);
    }
    boxes[node] = box;
  }

  // No point of the node has a smaller squared distance, as both round alike.
  ON_BOTH T least_distance(int64_t node, const T* query) const {
    T total = 0;
    for (int axis = 0; axis < boxed_axes(); ++axis) {
      const T below = boxes[node].low[axis] - query[axis], above = query[axis] - boxes[node].high[axis];
      const T outside = below > 0 ? below : 0, gap = above > outside ? above : outside;
      total += gap * gap;
    }
    return total;
  }

  ON_BOTH void measure_leaf(int64_t leaf, const T* query, T* __restrict distances) const {
    for (int lane = 0; lane < kLeafPoints; ++lane) {
      distances[lane] = 0;
    }
    const T* line = lanes + leaf * points.axes * kLeafPoints;
    for (int64_t axis = 0; axis < points.axes; ++axis, line += kLeafPoints) {
      const T own = query[axis];
#pragma omp simd
      for (int lane = 0; lane < kLeafPoints; ++lane) {
        distances[lane] += (line[lane] - own) * (line[lane] - own);
      }
    }
  }

  // Calls `visit(a point's number, the rank of its distance)` for those of a cloud whose rank is at most `limit`.
  // Near leaves come first, and `visit` may lower the limit.
  template <class Visit>
  ON_BOTH void search(const T* query, int64_t cloud, const Unsigned<T>& limit, Visit visit) const {
    if (cloud < 0 || cloud >= points.clouds || points.start(cloud) >= points.start(cloud + 1)) {
      return;
    }
    const int64_t first = points.start(cloud), end = points.start(cloud + 1);
    const int left = first_leaf + first / kLeafPoints, right = first_leaf + (end - 1) / kLeafPoints;
    Pending pending[kDeepestTree];
    pending[0] = {0, left, 0};
    while (pending[0].node != right >> pending[0].height) {
      pending[0] = {0, pending[0].node / 2, pending[0].height + 1};
    }
    for (int count = 1; count;) {
      const Pending next = pending[--count];
      if (next.rank > limit) {
        continue;
      }
      if (!next.height) {
        visit_leaf(next.node - first_leaf, query, first, end, limit, visit);
        continue;
      }
      const int height = next.height - 1, one = 2 * next.node, other = one + 1;
      const Pending children[] = {{rank_of(least_distance(one, query)), one, height},
                                  {rank_of(least_distance(other, query)), other, height}};
      const bool has_one = one >= left >> height, has_other = other <= right >> height;
      const bool other_is_nearer = !has_one || (has_other && children[1].rank < children[0].rank);
      if (has_one && has_other) {
        pending[count++] = other_is_nearer ? children[0] : children[1];
      }
      pending[count++] = other_is_nearer ? children[1] : children[0];
    }
  }

  const Points points;
  const int64_t leaves;
  int64_t first_leaf = 1;  // a power of two
  int32_t* order = nullptr;
  T* lanes = nullptr;  // [leaf, axis, point]
  Box<T>* boxes = nullptr;

 private:
  struct Pending {
    Unsigned<T> rank;
    int node, height;
  };

  template <class Visit>
  ON_BOTH void visit_leaf(int64_t leaf, const T* query, int64_t first, int64_t end, const Unsigned<T>& limit,
                          Visit visit) const {
    T distances[kLeafPoints];
    measure_leaf(leaf, query, distances);
    for (int lane = 0; lane < kLeafPoints; ++lane) {
      const int64_t position = leaf * kLeafPoints + lane;
      if (rank_of(distances[lane]) <= limit && position >= first && position < end) {
        visit(order[position], rank_of(distances[lane]));
      }
    }
  }
};

// A tree with its memory, which is not yet filled.
template <class T>
struct OwnedTree : Tree<T> {
  OwnedTree(const PointSearch& search, Context& context)
      : Tree<T>(search.points),
        order_(context, search.device, this->points.count),
        lanes_(context, search.device, this->leaves * kLeafPoints * this->points.axes),
        boxes_(context, search.device, 2 * this->first_leaf) {
    this->order = order_.data();
    this->lanes = lanes_.data();
    this->boxes = boxes_.data();
  }

 private:
  const Scratch<int32_t> order_;
  const Scratch<T> lanes_;
  const Scratch<Box<T>> boxes_;
};

}  // namespace onnx_ops
