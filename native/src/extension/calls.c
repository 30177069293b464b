#include "extension/calls.h"

#define CALL(name, when, argument, handler, look) #name " " #when " " #argument "\n"
#define OLD_CALL CALL

const char *brokered_calls(void) {
    return
#include "common/brokered_calls.h"
        ;
}
