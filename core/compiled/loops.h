/* A few threads that serve all of a node server's connections, for as long as those ask for nothing but rows. */
#pragma once

#include "holder.h"

enum { MOST_LOOPS = 64 };

typedef struct {
    int polls[MOST_LOOPS]; /* An epoll descriptor for each thread. */
    int count;
    _Atomic unsigned turn;
    pthread_mutex_t lock;
    pthread_cond_t returned;
    Connection *first_returned, *last_returned;
} Loops;

/* These two set errno if they fail. */
bool loops_open(Loops *loops, int count);
bool loops_adopt(Loops *loops, int socket, Segments *segments);

/* The work of one thread. It never returns. */
void loops_run(Loops *loops, int number);

/* Wait for a connection that has ended or needs Python. The caller frees it, and its `in`. */
Connection *loops_next_returned(Loops *loops);
