/* What the devices and MPI say of themselves and their libraries, for tycho.doctor. */
#include "binding.h"

#include "dist/world.h"

#include <stdlib.h>

static int push_report(lua_State *L, void (*write)(ty_text *))
{
    ty_text report = {0};
    tyl_call call = tyl_enter(L);
    write(&report);
    if (report.data)
        ty_pool_add(report.data, free);
    return tyl_return(L, &call, ty_text_value(report.data ? report.data : ""));
}

static int cpu_report(lua_State *L)
{
    return push_report(L, ty_cpu_report);
}

static int cuda_report(lua_State *L)
{
    return push_report(L, ty_cuda_report);
}

static int dist_report(lua_State *L)
{
    return push_report(L, ty_dist_report);
}

void tyl_open_reports(lua_State *L)
{
    tyl_register(L, (const luaL_Reg[]){{"cpu_report", cpu_report},
                                       {"cuda_report", cuda_report},
                                       {"dist_report", dist_report},
                                       {NULL, NULL}});
}
