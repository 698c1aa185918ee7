// What Nearest, Radius and Farthest do for one query or one leaf, on both devices.
#pragma once

#include "points/tree.h"

namespace onnx_ops {

template <class T>
struct Queries {
  Queries(const PointSearch& search, const Tree<T>& tree)
      : search(search),
        tree(tree),
        are_the_points(search.queries.coordinates == search.points.coordinates &&
                       search.queries.count == search.points.count) {}

  // Queries that follow each other then visit the same leaves.
  ON_BOTH int64_t in_turn(int64_t turn) const { return are_the_points ? tree.order[turn] : turn; }

  template <class Visit>
  ON_BOTH void search_for(int64_t query, const Unsigned<T>& limit, Visit visit) const {
    const T* const own = static_cast<const T*>(search.queries.coordinates) + query * search.queries.axes;
    tree.search(own, search.queries.cloud_of(query), limit, visit);
  }

  template <class Visit>
  ON_BOTH void each_within_radius(int64_t query, Visit visit) const {
    const T squared_radius = *static_cast<const T*>(search.squared_radius);
    if (!(squared_radius > 0)) {
      return;
    }
    search_for(query, rank_of(squared_radius) - 1, [&](int32_t point, Unsigned<T>) {
      if (!search.skips_itself || point != query) {
        visit(point);
      }
    });
  }

  struct Candidate {
    Unsigned<T> rank;
    int32_t point;
  };

  // `best` has room for as many entries as can be found, which lie `step` apart.
  ON_BOTH void find_nearest(int64_t query, Candidate* best, int64_t step, int64_t* result) const {
    const int64_t most = search.most;
    Unsigned<T> limit = ~Unsigned<T>(0);
    int64_t count = 0;
    search_for(query, limit, [&](int32_t point, Unsigned<T> rank) {
      auto precedes = [&](const Candidate& other) {
        return rank < other.rank || (rank == other.rank && point < other.point);
      };
      if (count == most && !precedes(best[(most - 1) * step])) {
        return;
      }
      int64_t place = count < most ? count++ : most - 1;
      for (; place && precedes(best[(place - 1) * step]); --place) {
        best[place * step] = best[(place - 1) * step];
      }
      best[place * step] = {rank, point};
      limit = count == most ? best[(most - 1) * step].rank : limit;
    });
    for (int64_t place = 0; place < most; ++place) {
      result[query * most + place] = place < count ? best[place * step].point : -1;
    }
  }

  const PointSearch search;
  const Tree<T> tree;
  const bool are_the_points;
};

// A point, with its squared distance to the nearest of the samples so far.
template <class T>
struct Remote {
  T distance;
  int32_t point;

  ON_BOTH bool beats(const Remote& other) const {
    return distance > other.distance || (distance == other.distance && point < other.point);
  }
};

// Farthest point sampling in one cloud. A new sample changes only the leaves that it is nearer to than they were.
template <class T>
struct Sampler {
  // `distances` has an entry for each point, and `remotest` one for each leaf and each cloud.
  ON_BOTH Sampler(const Tree<T>& tree, int64_t cloud, T* distances, Remote<T>* remotest)
      : tree(tree),
        first(tree.points.start(cloud)),
        end(tree.points.start(cloud + 1)),
        first_leaf(first / kLeafPoints),
        end_leaf(first < end ? divided_up(end, kLeafPoints) : 0),
        distances(distances),
        remotest(remotest + cloud) {}

  ON_BOTH Remote<T> none() const { return {-1, int32_t(first)}; }

  // It returns the leaf's remotest point.
  ON_BOTH Remote<T> take_in(int64_t leaf, int32_t sample, bool is_first) const {
    if (!is_first && tree.least_distance(tree.first_leaf + leaf, tree.point(sample)) >= remotest[leaf].distance) {
      return remotest[leaf];
    }
    T measured[kLeafPoints];
    tree.measure_leaf(leaf, tree.point(sample), measured);
    Remote<T> best = none();
    for (int lane = 0; lane < kLeafPoints; ++lane) {
      const int64_t position = leaf * kLeafPoints + lane;
      if (position >= first && position < end) {
        distances[position] = is_first || measured[lane] < distances[position] ? measured[lane] : distances[position];
        const Remote<T> own = {distances[position], tree.order[position]};
        best = own.beats(best) ? own : best;
      }
    }
    return remotest[leaf] = best;
  }

  const Tree<T>& tree;
  const int64_t first, end, first_leaf, end_leaf;
  T* const distances;
  Remote<T>* const remotest;
};

}  // namespace onnx_ops
