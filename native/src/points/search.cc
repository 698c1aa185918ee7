#include "points/search.h"

namespace onnx_ops {
namespace {

constexpr int64_t kMostPoints = INT32_MAX - 64;

}  // namespace

PointSearch::PointSearch(Context& context, Query query) : query(query) {
  const Input settings(context, 0);
  const int64_t count = query == Query::kRadius ? 2 : 1;
  REQUIRE(settings.shape.size() == 1 && settings.shape[0] == count, "it has the wrong number of settings");
  most = static_cast<const int64_t*>(settings.data)[0];
  skips_itself = query == Query::kRadius && static_cast<const int64_t*>(settings.data)[1];
  REQUIRE(most >= 0 && (query == Query::kRadius || most <= kMostPoints), "the count must be from 0 to 2**31");
  read_points(context, 1, points);
  read_bounds(context, 2, points);
  if (query == Query::kFarthest) {
    queries.count = most;
    read_bounds(context, 3, queries);
  } else {
    read_points(context, 3, queries);
    read_bounds(context, 4, queries);
    REQUIRE(points.axes == queries.axes, "the points and the queries must have equally many coordinates");
  }
  REQUIRE(points.clouds == queries.clouds, "both lists of bounds must have equally many clouds");
  if (query == Query::kRadius) {
    const Input given(context, 5);
    REQUIRE(given.shape.size() == 1 && given.shape[0] == 1, "the squared radius must be one number");
    squared_radius = given.data;
  }
}

void PointSearch::read_points(Context& context, size_t position, Points& read) {
  const Input given(context, position);
  REQUIRE(given.shape.size() == 2, "the points must be 2-d");
  REQUIRE(given.shape[0] <= kMostPoints, "there must be fewer than 2**31 points");
  read.coordinates = given.data;
  read.count = given.shape[0];
  read.axes = given.shape[1];
  type = given.type;
  device = given.device;
}

void PointSearch::read_bounds(Context& context, size_t position, Stretches& read) {
  const Input given(context, position);
  REQUIRE(given.shape.size() == 1 && given.shape[0], "the bounds must be 1-d, and not empty");
  read.bounds = static_cast<const int64_t*>(given.data);
  read.clouds = given.shape[0] - 1;
}

}  // namespace onnx_ops
