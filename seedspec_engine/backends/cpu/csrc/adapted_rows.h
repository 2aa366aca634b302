// Adds adapters' terms to the results of a step's rows.
#pragma once

#include <vector>

#include "adapter.h"
#include "row.h"

namespace seedspec {

// Rows are grouped by adapter, so a step reads each adapter once, wherever its rows lie.
//
// down(x) and up(down(x)) are matmuls like any other, on fp32 inputs: an output is one chain of
// FMAs. The result is multiplied by the scale, and then added to the op's own.
class AdaptedRows {
 public:
  AdaptedRows(const Program& program, const Kernels& kernels, ThreadPool& pool)
      : widest_input_(program.widest_operand), kernels_(kernels), pool_(pool) {}

  // Groups these rows, which the other functions then mean.
  void plan(const std::vector<Row>& rows);

  // Adds an Embed's terms to one row of `out`. Any thread may call it.
  void add_looked_up(int op_index, int row, int table_row, const Rows& out) const;

  // A Linear's terms take three calls. This one keeps a row's input, and any thread may call it.
  void gather(int op_index, int row, const float* x, int width) const;
  // Lists the down matmuls. Each is a few long chains, which would keep most threads waiting, so
  // the caller runs them beside the op's own matmul.
  void list_downs(int op_index, std::vector<Matrix::Use>& uses) const;
  // Adds the terms to `out`, once those have run.
  void add_ups(int op_index, const Rows& out);

 private:
  // One adapter's rows. They have adjacent places in inputs_ and inner_.
  struct Group {
    const Terms* terms;
    int first_place;
    int size;
  };

  // Some of one term's outputs, for some adjacent places.
  struct Task {
    const LowRank* term;
    int first_place;
    int num_places;
    int inner_column;
    int first_panel;
    int num_panels;
  };

  struct Member {
    const Terms* terms;  // null if the row has none
    int place;
  };

  template <class Visit>
  void for_each_term(int op_index, Visit visit) const;
  void add_up(const Task& task, const Rows& out) const;

  const int widest_input_;
  const Kernels& kernels_;
  ThreadPool& pool_;

  std::vector<Member> members_;  // by row
  std::vector<int> rows_;        // by place
  std::vector<Group> groups_;
  std::vector<Task> tasks_;
  Rows inputs_;  // by place: x
  Rows inner_;   // by place: each term's down(x), from a new panel
};

}  // namespace seedspec
