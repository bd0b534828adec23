// Reads a tree of named fields, which is how Python's records cross into an op.
//
// `step/cpu.py` writes the tree, and describes its form.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/bindings/arguments.h"

namespace ctx2lora::cpu {

class FieldTree {
 public:
  class Field;

  // `words` is separated by spaces.
  FieldTree(const Tensors& tensors, const Tensor& fields, std::string words)
      : tensors_(tensors), text_(std::move(words)) {
    STD_TORCH_CHECK(fields.is_cpu() && fields.scalar_type() == ScalarType::Double &&
                        fields.is_contiguous() && fields.dim() == 2 && fields.size(0) > 0 &&
                        fields.size(1) == 3,
                    "the fields must be contiguous float64 on the CPU, in rows of 3");
    nodes_ = static_cast<const Node*>(fields.data_ptr()), is_read_.resize(fields.size(0));
    std::replace(text_.begin(), text_.end(), ' ', '\0');
    for (size_t start = 0; start < text_.size(); start += words_.back().size() + 1) {
      words_.emplace_back(text_.c_str() + start);
    }
    for (int64_t i = 0; i < std::ssize(is_read_); ++i) {
      const Node& node = nodes_[i];
      STD_TORCH_CHECK(node.name >= 0 && node.name < words_.size() && node.end >= i + 1 &&
                          node.end <= is_read_.size(),
                      "the tree of fields is damaged");
    }
  }

  Field root();

  // A field that Python sends and C++ ignores would give a wrong result in silence.
  void check_all_read() const {
    const auto unread = std::find(is_read_.begin(), is_read_.end(), false);
    STD_TORCH_CHECK(unread == is_read_.end(), "the CPU's kernels do not know the field ",
                    name(unread - is_read_.begin()));
  }

 private:
  struct Node {
    double name, end, value;
  };

  std::string_view name(int64_t node) const { return words_[int64_t(nodes_[node].name)]; }

  const Tensors& tensors_;
  std::string text_;
  std::vector<std::string_view> words_;
  const Node* nodes_;
  std::vector<char> is_read_;
};

class FieldTree::Field {
 public:
  Field(FieldTree& tree, int64_t node) : tree_(&tree), node_(node) { tree.is_read_[node] = true; }

  // Python leaves out a field that is None or False.
  std::optional<Field> find(std::string_view name) const {
    for (int64_t child = node_ + 1; child < end(node_); child = end(child)) {
      if (tree_->name(child) == name) return Field(*tree_, child);
    }
    return std::nullopt;
  }

  bool flag(std::string_view name) const { return find(name).has_value(); }

  Field operator[](std::string_view name) const {
    const std::optional<Field> field = find(name);
    STD_TORCH_CHECK(field, "the record ", tree_->name(node_), " has no field ", name);
    return *field;
  }

  std::vector<Field> items() const {
    std::vector<Field> children;
    for (int64_t child = node_ + 1; child < end(node_); child = end(child)) {
      children.emplace_back(*tree_, child);
    }
    return children;
  }

  bool is_record() const { return end(node_) > node_ + 1; }
  float real() const { return tree_->nodes_[node_].value; }

  int64_t integer(int64_t limit = INT32_MAX) const {
    const double value = tree_->nodes_[node_].value;
    STD_TORCH_CHECK(value >= 0 && value < limit, "the field ", tree_->name(node_),
                    " is out of range");
    return value;
  }

  const Tensor& tensor() const { return tree_->tensors_[integer(tree_->tensors_.size())]; }

  // It is followed by a null character, and lasts as long as the tree.
  std::string_view word() const { return tree_->words_[integer(tree_->words_.size())]; }

 private:
  int64_t end(int64_t node) const { return tree_->nodes_[node].end; }

  FieldTree* tree_;
  int64_t node_;
};

inline FieldTree::Field FieldTree::root() { return {*this, 0}; }

}  // namespace ctx2lora::cpu
