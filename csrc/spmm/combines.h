// The arithmetic of each reduction, on one vector of columns. A combine has
//   Source    what an edge reads of its other end,
//   State     what a row has gathered so far,
//   emptied   the same row's State before any edge,
//   add       one more edge, and
//   merge     the State of more edges.
#pragma once

#include "core/vec.h"

namespace graphfuse::GRAPHFUSE_ISA {

// Stands in for the weight of an unweighted edge, so that the product costs nothing.
struct One {};

template <class V>
GRAPHFUSE_INLINE V operator*(V v, One) {
  return v;
}

template <class T>
struct Sum {
  struct Source {
    Vec<T> x;
  };
  struct State {
    Vec<T> sum;
  };

  static GRAPHFUSE_INLINE State emptied(const State&) { return {Vec<T>{}}; }
  static GRAPHFUSE_INLINE void add(State& state, const Source& source, One) {
    state.sum += source.x;
  }
  static GRAPHFUSE_INLINE void add(State& state, const Source& source, T weight) {
    state.sum = mul_add(source.x, splat(weight), state.sum);
  }
  static GRAPHFUSE_INLINE void merge(State& state, const State& more) { state.sum += more.sum; }
};

// The largest message, and how many are that large. A NaN takes the peak and keeps it.
template <class T>
struct Max {
  struct Source {
    Vec<T> x;
  };
  struct State {
    Vec<T> peak, ties;
  };

  static GRAPHFUSE_INLINE State empty() { return {splat<T>(-INFINITY), Vec<T>{}}; }
  static GRAPHFUSE_INLINE State emptied(const State&) { return empty(); }
  template <class Weight>
  static GRAPHFUSE_INLINE void add(State& state, const Source& source, Weight weight) {
    merge(state, {source.x * weight, splat<T>(1)});
  }
  static GRAPHFUSE_INLINE void merge(State& state, const State& more) {
    const auto is_higher = more.peak > state.peak;
    const Vec<T> tied = more.peak == state.peak ? state.ties + more.ties : state.ties;
    state.ties = is_higher ? more.ties : tied;
    state.peak = more.peak != more.peak ? more.peak : is_higher ? more.peak : state.peak;
  }
};

// A message's part of the gradient in a maximum. All messages have a part in a NaN.
template <class V>
GRAPHFUSE_INLINE V share_of(V message, V peak, V share) {
  return message < peak ? V{} : share;
}

// Runs over the transpose: a row is a source, which forms each of its messages again.
template <class T>
struct MaxGradient {
  struct Source {
    Vec<T> peak, share;
  };
  struct State {
    Vec<T> x, sum;
  };

  static GRAPHFUSE_INLINE State emptied(const State& state) { return {state.x, Vec<T>{}}; }
  template <class Weight>
  static GRAPHFUSE_INLINE void add(State& state, const Source& source, Weight weight) {
    state.sum += share_of(state.x * weight, source.peak, source.share) * weight;
  }
  static GRAPHFUSE_INLINE void merge(State& state, const State& more) { state.sum += more.sum; }
};

}  // namespace graphfuse::GRAPHFUSE_ISA
