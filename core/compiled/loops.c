#include "loops.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "spin.h"

enum { MOST_EVENTS = 64 };

bool loops_open(Loops *loops, int count) {
    *loops = (Loops){.lock = PTHREAD_MUTEX_INITIALIZER, .returned = PTHREAD_COND_INITIALIZER};
    for (; loops->count < count; loops->count++) {
        loops->polls[loops->count] = epoll_create1(EPOLL_CLOEXEC);
        if (loops->polls[loops->count] < 0) return false;
    }
    return true;
}

static bool watch(int poll, int operation, Connection *connection) {
    struct epoll_event event = {.events = connection->state == AWAITS_INPUT ? EPOLLIN : EPOLLOUT};
    event.data.ptr = connection;
    return !epoll_ctl(poll, operation, connection->socket, &event);
}

bool loops_adopt(Loops *loops, int socket, Segments *segments) {
    Connection *connection = malloc(sizeof *connection);
    if (!connection) return false;
    *connection = (Connection){.socket = socket, .segments = segments, .state = AWAITS_INPUT};
    if (watch(loops->polls[loops->turn++ % loops->count], EPOLL_CTL_ADD, connection)) return true;
    free(connection);
    return false;
}

static void give_back(Loops *loops, Connection *connection) {
    pthread_mutex_lock(&loops->lock);
    *(loops->first_returned ? &loops->last_returned->next : &loops->first_returned) = connection;
    loops->last_returned = connection;
    pthread_cond_signal(&loops->returned);
    pthread_mutex_unlock(&loops->lock);
}

Connection *loops_next_returned(Loops *loops) {
    pthread_mutex_lock(&loops->lock);
    while (!loops->first_returned) pthread_cond_wait(&loops->returned, &loops->lock);
    Connection *connection = loops->first_returned;
    loops->first_returned = connection->next;
    pthread_mutex_unlock(&loops->lock);
    return connection;
}

static int await_events(int poll, struct epoll_event *events) {
    for (Spin spin = spin_begin(); spin_goes_on(&spin);) {
        int ready = epoll_wait(poll, events, MOST_EVENTS, 0);
        if (ready > 0) {
            spin_paid();
            return ready;
        }
    }
    return epoll_wait(poll, events, MOST_EVENTS, -1);
}

void loops_run(Loops *loops, int number) {
    int poll = loops->polls[number];
    Spares spares = {0};
    struct epoll_event events[MOST_EVENTS];
    for (;;) {
        int ready = await_events(poll, events);
        for (int i = 0; i < ready; i++) {
            Connection *connection = events[i].data.ptr;
            State before = connection->state;
            connection->state = connection_advance(connection, &spares);
            if (connection->state == NEEDS_PYTHON || connection->state == HAS_ENDED) {
                watch(poll, EPOLL_CTL_DEL, connection);
                give_back(loops, connection);
            } else if (connection->state != before) {
                watch(poll, EPOLL_CTL_MOD, connection);
            }
        }
    }
}
