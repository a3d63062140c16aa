// Answers a question with the model that export.py has compiled. docs/compiled-models.md has the
// commands that build and run it.
#include <chrono>
#include <fstream>
#include <iostream>
#include <map>
#include <regex>

#include <tarry/tarry.hpp>

namespace {

using Tokens = std::vector<int64_t>;

// Byte-pair encoding, for a vocabulary whose tokens are in the order of their merges.
class Vocabulary {
 public:
  explicit Vocabulary(const std::string& path) {
    std::ifstream file(path);
    if (!file) throw std::runtime_error(path + " cannot be read");
    for (std::string line; std::getline(file, line);) {
      std::string& text = texts_.emplace_back();
      for (size_t i = 0; i < line.size(); i += 2)
        text += static_cast<char>(std::stoi(line.substr(i, 2), nullptr, 16));
      ids_.emplace(text, texts_.size() - 1);
    }
  }

  const std::string& text(int64_t token) const { return texts_.at(token); }
  int64_t id(const std::string& text) const {
    const auto found = ids_.find(text);
    if (found == ids_.end()) throw std::runtime_error("the vocabulary lacks " + text);
    return found->second;
  }

  void encode(const std::string& text, Tokens& tokens) const {
    // A bounded length keeps the matcher's recursion shallow.
    const std::regex word(
        R"('s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]{1,64}|\d| ?[^\sA-Za-z\d]{1,64}|\s)");
    for (std::sregex_iterator next(text.begin(), text.end(), word), end; next != end; ++next) {
      for (const std::string& piece : pieces_of(next->str())) tokens.push_back(id(piece));
    }
  }

 private:
  std::vector<std::string> pieces_of(const std::string& word) const {
    std::vector<std::string> pieces;
    for (const char byte : word) pieces.emplace_back(1, byte);
    for (;;) {
      std::pair<int64_t, size_t> first{INT64_MAX, 0};  // the earliest merge, and where it ends
      for (size_t i = 1; i < pieces.size(); ++i) {
        if (const auto merged = ids_.find(pieces[i - 1] + pieces[i]); merged != ids_.end())
          first = std::min(first, {merged->second, i});
      }
      if (first.second == 0) return pieces;
      pieces[first.second - 1] += pieces[first.second];
      pieces.erase(pieces.begin() + static_cast<std::ptrdiff_t>(first.second));
    }
  }

  std::vector<std::string> texts_;
  std::map<std::string, int64_t> ids_;
};

void answer(const std::string& folder, const std::string& question) {
  const Vocabulary vocabulary(folder + "/vocabulary.txt");
  const int64_t start = vocabulary.id("<|im_start|>");
  const int64_t end = vocabulary.id("<|im_end|>");
  Tokens tokens{start};
  vocabulary.encode("user\n" + question, tokens);
  tokens.insert(tokens.end(), {end, vocabulary.id("\n"), start});
  vocabulary.encode("assistant\n", tokens);

  const tarry::Model model(folder + "/model.tarry");
  tarry::Instance decoder(model);  // which holds the key-value cache
  const auto next_token = [&](Tokens& unseen) {
    const tarry::Tensor logits =
        decoder.run({{unseen.data(), {static_cast<int64_t>(unseen.size())}}})[0];
    const float* const scores = logits.data<float>();
    return std::max_element(scores, scores + logits.size()) - scores;
  };

  const int64_t room = model.inputs()[0].most[0] - static_cast<int64_t>(tokens.size());
  tokens = {next_token(tokens)};
  const auto began = std::chrono::steady_clock::now();
  int count = 0;
  for (; count < room && tokens[0] != end; ++count) {
    std::cout << vocabulary.text(tokens[0]) << std::flush;
    tokens = {next_token(tokens)};
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
  std::cout << '\n';
  std::cerr << '[' << count << " tokens, " << count / seconds.count() << " a second]\n";
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: generate FOLDER QUESTION\n";
    return 2;
  }
  try {
    answer(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
