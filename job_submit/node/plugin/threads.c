/* The plugin's threads, each of which calls one function again and again. */
#include <signal.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

uint64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec / 1000000;
}

/* 0 for a time that is unset. */
uint64_t since(uint64_t then_ms)
{
	return then_ms ? now_ms() - then_ms : 0;
}

uint64_t random_below(uint64_t bound)
{
	uint64_t value;

	return bound && getrandom(&value, sizeof(value), GRND_NONBLOCK) > 0 ? value % bound : 0;
}

static void *run(void *argument)
{
	struct thread *thread = argument;

	while (!thread->stops) {
		uint64_t wait_ms = thread->turn();
		struct timespec next;

		/* A step back of the wall clock must not leave a job unwatched. */
#if __GLIBC_PREREQ(2, 30)
		clock_gettime(CLOCK_MONOTONIC, &next);
#else
		clock_gettime(CLOCK_REALTIME, &next);
#endif
		next.tv_nsec += (long)(wait_ms % SECOND) * 1000000;
		next.tv_sec += (time_t)(wait_ms / SECOND) + next.tv_nsec / 1000000000;
		next.tv_nsec %= 1000000000;
#if __GLIBC_PREREQ(2, 30)
		sem_clockwait(&thread->wake, CLOCK_MONOTONIC, &next);
#else
		sem_timedwait(&thread->wake, &next);
#endif
	}
	return NULL;
}

void start_thread(struct thread *thread, uint64_t (*turn)(void))
{
	sigset_t all, before;

	thread->turn = turn;
	thread->stops = false;
	sem_init(&thread->wake, 0, 0);
	/* Signals are for Slurm's own threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	thread->owner = pthread_create(&thread->id, NULL, run, thread) ? 0 : getpid();
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void stop_thread(struct thread *thread)
{
	if (thread->owner != getpid())
		return;
	thread->stops = true;
	sem_post(&thread->wake);
	pthread_join(thread->id, NULL);
	thread->owner = 0;
}
