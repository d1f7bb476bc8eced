#include "dispatch/private.h"

#include "base/fork.h"

TY_STATIC_LOCK(lock);

ty_value ty_invoke_private(ty_private_operator *private_row, const ty_value *args, int count)
{
    if (!private_row->ready && !ty_failure()) {
        pthread_mutex_lock(&lock);
        if (!private_row->ready) {
            private_row->entry = (ty_entry){.row = &private_row->row, .name = private_row->row.name};
            private_row->ready = !ty_parse_signature(&private_row->entry);
        }
        pthread_mutex_unlock(&lock);
    }
    return ty_dispatch(&private_row->entry, &(ty_arguments){args, count});
}
