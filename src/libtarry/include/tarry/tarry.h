/* libtarry: runs a model that `python -m tarry compile` has written, without Python.
 *
 * A model's file is machine code, so load only one that you trust.
 *
 * A function that can fail returns a status, and tarry_last_error() then says why. Threads may
 * share a model. An instance belongs to one thread at a time. Later releases only add to this API.
 */
#ifndef TARRY_TARRY_H
#define TARRY_TARRY_H

/* NOLINTBEGIN(performance-enum-size) */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TARRY_API __attribute__((visibility("default")))
#define TARRY_MAX_RANK 16

typedef enum tarry_status {
  TARRY_OK = 0,
  TARRY_ERROR_FILE = 1,      /* missing, truncated, damaged or newer */
  TARRY_ERROR_PROCESSOR = 2, /* it was compiled for another */
  TARRY_ERROR_ARGUMENT = 3,
  TARRY_ERROR_CHECK = 4,     /* an index was out of range, or an assertion did not hold */
  TARRY_ERROR_CUSTOM_OP = 5, /* its function is not registered, or has failed */
  TARRY_ERROR_MEMORY = 6,
  TARRY_ERROR_INTERNAL = 7
} tarry_status;

typedef int32_t tarry_dtype;
enum {
  TARRY_BOOL = 0, /* a byte, which is 0 or 1 */
  TARRY_UINT8 = 1,
  TARRY_INT8 = 2,
  TARRY_INT16 = 3,
  TARRY_INT32 = 4,
  TARRY_INT64 = 5,
  TARRY_FLOAT16 = 6,
  TARRY_BFLOAT16 = 7,
  TARRY_FLOAT32 = 8,
  TARRY_FLOAT64 = 9
};

/* Row-major elements with no gaps, each aligned to its size. */
typedef struct tarry_tensor {
  void* data;
  tarry_dtype dtype;
  int32_t rank;
  int64_t shape[TARRY_MAX_RANK];
} tarry_tensor;

/* An input or an output. It lasts as long as its model. */
typedef struct tarry_tensor_info {
  const char* name;
  tarry_dtype dtype;
  int32_t rank;
  int64_t shape[TARRY_MAX_RANK]; /* with -1 for each dynamic dimension */
  /* The range of each dimension. `most` is INT64_MAX where none is declared. */
  int64_t least[TARRY_MAX_RANK];
  int64_t most[TARRY_MAX_RANK];
  int32_t is_written; /* whether a run changes this input */
} tarry_tensor_info;

typedef struct tarry_model tarry_model;
typedef struct tarry_instance tarry_instance;

/* The message of this thread's last failure. It lasts until the next. */
TARRY_API const char* tarry_last_error(void);
/* Like "float32", and its size in bytes. They are NULL and 0 for an unknown dtype. */
TARRY_API const char* tarry_dtype_name(tarry_dtype dtype);
TARRY_API size_t tarry_dtype_size(tarry_dtype dtype);

/* Checks the file and maps it. It must not be changed in place while the model lasts. A run uses up
 * to `threads` threads, or with 0 one for each core. */
TARRY_API tarry_status tarry_model_load(const char* path, int threads, tarry_model** model);
/* Its instances keep working. */
TARRY_API void tarry_model_free(tarry_model* model);

/* Which of the file's targets was loaded, like "x86-64-v3". */
TARRY_API const char* tarry_model_target(const tarry_model* model);
TARRY_API size_t tarry_model_input_count(const tarry_model* model);
TARRY_API size_t tarry_model_output_count(const tarry_model* model);
/* NULL past the last. */
TARRY_API const tarry_tensor_info* tarry_model_input(const tarry_model* model, size_t index);
TARRY_API const tarry_tensor_info* tarry_model_output(const tarry_model* model, size_t index);

/* Sets the dtype, rank and shape of each output, for these inputs. Of their data it reads only that
 * of dynamic integers. It also readies the program for their sizes, as the first run would. */
TARRY_API tarry_status tarry_model_output_shapes(const tarry_model* model,
                                                 const tarry_tensor* inputs, size_t input_count,
                                                 tarry_tensor* outputs, size_t output_count);

/* An argument of a custom op. Each tensor of a list is one, with a name like "xs[0]". */
typedef struct tarry_argument {
  const char* name;
  /* NULL unless it is a tensor, a number or a list of numbers. A number is an int64, a float64 or a
   * bool of rank 0, and a list has rank 1. */
  const tarry_tensor* tensor;
  /* NULL unless it is a string, or a dtype or the like, by name. None has neither. */
  const char* text;
  int32_t is_written; /* whether the op mutates this tensor. No other may be written. */
} tarry_argument;

/* Fills the data of `results`. Returns NULL, or else a message that fails the run, and that must
 * last until the run returns. It is called on the thread that calls tarry_run. */
typedef const char* (*tarry_custom_op)(void* context, const tarry_argument* arguments,
                                       size_t argument_count, const tarry_tensor* results,
                                       size_t result_count);

/* `op` is like "mylib::scale". The function replaces any that was registered before. */
TARRY_API tarry_status tarry_model_register(tarry_model* model, const char* op,
                                            tarry_custom_op function, void* context);

/* An instance holds the buffers that the model mutates, and a random generator with a random seed.
 */
TARRY_API tarry_status tarry_instance_create(const tarry_model* model, tarry_instance** instance);
TARRY_API void tarry_instance_free(tarry_instance* instance);
TARRY_API tarry_status tarry_instance_seed(tarry_instance* instance, uint64_t seed);
/* Gives its buffers the values that they had when the model was compiled. */
TARRY_API tarry_status tarry_instance_reset(tarry_instance* instance);

/* Writes the outputs, whose shapes must be those of tarry_model_output_shapes. If it fails, the
 * instance and the inputs are as they were, and the outputs may hold anything. */
TARRY_API tarry_status tarry_run(tarry_instance* instance, const tarry_tensor* inputs,
                                 size_t input_count, const tarry_tensor* outputs,
                                 size_t output_count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(performance-enum-size) */

#endif
