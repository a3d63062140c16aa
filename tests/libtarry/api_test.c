/* The C API, from C. `api_test MODEL` takes the model of test_native_programs.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tarry/tarry.h>

#define EXPECT(holds) expect((holds), #holds)
#define EXPECT_ERROR(call, status, text) \
  EXPECT((call) == (status) && strstr(tarry_last_error(), (text)))

enum { kWidth = 5, kMostRows = 40 };

static void expect(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s does not hold. The last error: %s\n", what, tarry_last_error());
  exit(1);
}

static const char* twice(void* calls, const tarry_argument* arguments, size_t argument_count,
                         const tarry_tensor* results, size_t result_count) {
  const tarry_tensor* const x = arguments[0].tensor;
  EXPECT(argument_count == 1 && result_count == 1 && strcmp(arguments[0].name, "x") == 0);
  ++*(int*)calls;
  if (((float*)x->data)[0] < 0) return "it is negative";
  for (int64_t i = 0; i < x->shape[0] * x->shape[1]; ++i)
    ((float*)results[0].data)[i] = 2 * ((float*)x->data)[i];
  return NULL;
}

/* ASan does not see what generated code writes, so the floats after the output are watched. */
static void run_rows(tarry_instance* instance, int rows, int runs) {
  float given[kMostRows * kWidth];
  float made[kMostRows * kWidth + 16];
  const tarry_tensor input = {given, TARRY_FLOAT32, 2, {rows, kWidth}};
  const tarry_tensor output = {made, TARRY_FLOAT32, 2, {rows, kWidth}};
  const int count = rows * kWidth;
  for (int i = 0; i < count; ++i) given[i] = (float)i;
  for (int i = 0; i < count + 16; ++i) made[i] = -1;
  EXPECT(tarry_run(instance, &input, 1, &output, 1) == TARRY_OK);
  for (int i = 0; i < count + 16; ++i) EXPECT(made[i] == (float)(i < count ? 2 * i + runs : -1));
}

static void misuse(tarry_model* model, tarry_instance* instance) {
  float memory[4 * kWidth] = {-1};
  const tarry_tensor input = {memory, TARRY_FLOAT32, 2, {1, kWidth}};
  const tarry_tensor output = {memory + 2 * kWidth, TARRY_FLOAT32, 2, {1, kWidth}};
  tarry_tensor wrong = output;
  EXPECT_ERROR(tarry_run(instance, &input, 1, &output, 1), TARRY_ERROR_CUSTOM_OP, "it is negative");
  EXPECT_ERROR(tarry_run(NULL, &input, 1, &output, 1), TARRY_ERROR_ARGUMENT, "`instance` is null");
  EXPECT_ERROR(tarry_run(instance, NULL, 1, &output, 1), TARRY_ERROR_ARGUMENT, "`inputs` is null");
  EXPECT_ERROR(tarry_run(instance, &input, 1, NULL, 0), TARRY_ERROR_ARGUMENT, "Expected 1 outputs");
  EXPECT_ERROR(tarry_run(instance, &input, 1, &input, 1), TARRY_ERROR_ARGUMENT, "shares memory");
  EXPECT_ERROR(tarry_model_register(model, "a::b", NULL, NULL), TARRY_ERROR_ARGUMENT, "is null");
  wrong.data = (char*)output.data + 1;
  EXPECT_ERROR(tarry_run(instance, &input, 1, &wrong, 1), TARRY_ERROR_ARGUMENT, "not aligned");
  wrong.data = NULL;
  EXPECT_ERROR(tarry_run(instance, &wrong, 1, &output, 1), TARRY_ERROR_ARGUMENT, "has no data");
  wrong.shape[0] = -2;
  EXPECT_ERROR(tarry_run(instance, &input, 1, &wrong, 1), TARRY_ERROR_ARGUMENT, "of shape [1, 5]");
  EXPECT_ERROR(tarry_run(instance, &wrong, 1, &output, 1), TARRY_ERROR_ARGUMENT, "is -2");
  wrong.rank = 17;
  EXPECT_ERROR(tarry_run(instance, &wrong, 1, &output, 1), TARRY_ERROR_ARGUMENT, "no tensor has");
}

int main(int count, char** arguments) {
  tarry_model* model = NULL;
  tarry_instance* instance = NULL;
  int calls = 0;
  EXPECT_ERROR(tarry_model_load(arguments[0], 0, &model), TARRY_ERROR_FILE, "not a compiled model");
  EXPECT_ERROR(tarry_model_load(NULL, 0, &model), TARRY_ERROR_ARGUMENT, "`path` is null");
  EXPECT(count == 2 && tarry_model_load(arguments[1], 3, &model) == TARRY_OK);
  EXPECT(tarry_model_input_count(model) == 1 && tarry_model_input(model, 1) == NULL);
  EXPECT(tarry_model_input(model, 0)->shape[0] == -1 &&
         tarry_model_input(model, 0)->most[0] == kMostRows);
  EXPECT(strcmp(tarry_dtype_name(tarry_model_output(model, 0)->dtype), "float32") == 0);
  EXPECT(tarry_model_register(model, "tests::twice", twice, &calls) == TARRY_OK);
  EXPECT(tarry_instance_create(model, &instance) == TARRY_OK);
  misuse(model, instance);
  tarry_model_free(model);
  for (int rows = 1; rows <= kMostRows; ++rows) run_rows(instance, rows, rows);
  EXPECT(tarry_instance_reset(instance) == TARRY_OK);
  run_rows(instance, 3, 1);
  EXPECT(calls == kMostRows + 2);
  tarry_instance_free(instance);
  return 0;
}
